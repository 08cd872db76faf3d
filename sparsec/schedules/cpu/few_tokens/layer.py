"""A linear layer and its epilogue as one kernel, for row-major activations."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial

import numpy as np
from tvm import tirx

from sparsec.epilogues import Step
from sparsec.epilogues.step import step_constants
from sparsec.formats.few_tokens.base import RowFormat
from sparsec.hardware import Cpu
from sparsec.schedules.cpu.encodings.widened import widened
from sparsec.schedules.cpu.few_tokens.epilogue import RowEpilogue
from sparsec.schedules.cpu.few_tokens.paths import SWITCH_DENSITY, WIDE, MakePath, Path, paths_of
from sparsec.schedules.tir import (
    Expr,
    either,
    function,
    index,
    invoke,
    let,
    loop,
    parallel,
    scratch,
    smaller,
    splat,
    when,
)

TOKEN_BLOCK = 192  # tokens that share one reading of the weights


def row_layer(
    path: MakePath,
    format: RowFormat,
    arrays: Mapping[str, np.ndarray],
    shape: tuple[int, int],
    epilogue: Sequence[Step],
    cpu: Cpu,
    tokens: range,
) -> tuple[tirx.PrimFunc, list[np.ndarray]]:
    """The kernel (x, *operands, *constants, bands, tokens, y) for these token counts, and its constants."""
    dtypes = {name: str(array.dtype) for name, array in arrays.items()}
    skip = "values" in arrays and bool(np.isfinite(widened(arrays["values"])).all())  # zero times NaN is NaN
    key = repr((format, dtypes, shape, [step.key for step in epilogue], cpu, tokens, skip))
    recipe = _Recipe(key, format, dtypes, shape, epilogue, cpu, paths_of(path, format, dtypes, cpu, tokens, skip))
    return _kernel(recipe), [*step_constants(epilogue), *arrays.values()]


def row_chain(steps: Sequence[Step], features: int, cpu: Cpu) -> tuple[tirx.PrimFunc, list[np.ndarray]]:
    """The kernel (x, *operands, *constants, tokens, y) of steps with no product, and its constants."""
    with function("row_chain", ([step.key for step in steps], features, cpu)) as kernel:
        x = kernel.pointer("x")
        epilogue = RowEpilogue(kernel, steps, features, cpu.lanes)
        tokens, y = kernel.integer("tokens"), kernel.pointer("y")
        with parallel(tokens) as token:
            epilogue.finish_band(x + token * features, y, token, index(0), index(features))
            epilogue.finish_row(y, token)
    return kernel.built, step_constants(steps)


@dataclass(frozen=True)
class _Recipe:
    key: str  # says all that the other fields do
    format: RowFormat
    dtypes: dict[str, str] = field(compare=False)
    shape: tuple[int, int]
    steps: Sequence[Step] = field(compare=False)
    cpu: Cpu
    paths: Sequence[Path] = field(compare=False)


@lru_cache(256)
def _kernel(recipe: _Recipe) -> tirx.PrimFunc:
    format, dtypes, cpu, paths, (outputs, inputs) = recipe.format, recipe.dtypes, recipe.cpu, recipe.paths, recipe.shape
    with function(f"{format.name}_rows", recipe.key) as kernel:
        x = kernel.pointer("x")
        epilogue = RowEpilogue(kernel, recipe.steps, outputs, cpu.lanes)
        arrays = [kernel.pointer(name, dtype) for name, dtype in dtypes.items()]
        bands, all_tokens, y = kernel.integer("bands"), kernel.integer("tokens"), kernel.pointer("y")
        held = smaller(all_tokens, TOKEN_BLOCK)
        prepared = scratch((held + WIDE) * format.prepared_inputs(inputs))
        listed = scratch(held * format.prepared_inputs(inputs), "int32")
        most_listed = int(SWITCH_DENSITY * inputs)

        with loop(0, all_tokens, TOKEN_BLOCK) as first_token:
            tokens = let(smaller(all_tokens - first_token, TOKEN_BLOCK))
            block = x + first_token * inputs

            def prepare(path: Path) -> None:
                if path.sparse:
                    prepare(path.sparse)
                    with when(listed[0] > most_listed):
                        invoke(path.prepare, block, prepared, listed, tokens, inputs)
                elif path.prepare is not None:
                    invoke(path.prepare, block, prepared, listed, tokens, inputs)

            _dispatch(paths, tokens, prepare)
            with parallel(bands) as band:
                first, end = (let(index(arrays[0][band + side])) for side in range(2))
                sums = scratch(held * format.tallest)
                with loop(0, tokens * (end - first), cpu.lanes) as at:
                    sums[at] = splat(0.0, cpu.lanes)

                def call(path: Path) -> None:
                    source = block if path.prepare is None else prepared
                    invoke(path.multiply, source, listed, sums, *arrays, band, tokens, inputs)

                def multiply(path: Path) -> None:
                    if path.sparse:
                        either(listed[0] > most_listed, partial(call, path), partial(call, path.sparse))
                    else:
                        call(path)

                _dispatch(paths, tokens, multiply)
                with loop(tokens) as token:
                    own = sums + token * (end - first)
                    epilogue.finish_band(own, y, first_token + token, first, smaller(end, outputs))
        if epilogue.needs_whole_rows:
            with parallel(all_tokens) as token:
                epilogue.finish_row(y, token)
    return kernel.built


def _dispatch(paths: Sequence[Path], tokens: Expr, emit: Callable[[Path], None]) -> None:
    if len(paths) == 1:
        emit(paths[0])
    else:
        either(tokens <= paths[0].most_tokens, partial(emit, paths[0]), partial(_dispatch, paths[1:], tokens, emit))
