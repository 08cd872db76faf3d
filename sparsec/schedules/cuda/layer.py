"""The host function of one layer: it picks a schedule by the number of tokens and launches its kernels."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tvm import tirx

from sparsec.epilogues import Step
from sparsec.formats.cuda import Arrays, Bitmask, Blocks, Csr, Deltas, DenseRows, Fragments, GpuFormat, TwoOfFour
from sparsec.schedules import tir
from sparsec.schedules.cuda import device
from sparsec.schedules.cuda.access import Sink, Source, Window, bind_steps
from sparsec.schedules.cuda.csr import Subwarps
from sparsec.schedules.cuda.deltas import DeltaRows, Expanded
from sparsec.schedules.cuda.direct import Direct
from sparsec.schedules.cuda.few_tokens import FewTokens, OneToken
from sparsec.schedules.cuda.norm import with_norms
from sparsec.schedules.cuda.schedule import Schedule, Weights
from sparsec.schedules.cuda.tensor_cores import TensorCores
from sparsec.schedules.cuda.warp_rows import WarpRows
from sparsec.schedules.cuda.warpgroups import Warpgroups

# Each schedule serves up to this many tokens. The last serves any number.
Dispatch = tuple[tuple[Schedule, int], ...]

_MOST_TOKENS = 1 << 30


@dataclass(frozen=True)
class Product:
    """All that a layer's code depends on, but for its schedule."""

    outputs: int
    inputs: int
    epilogue: tuple[Step, ...] = ()
    dtypes: tuple[str, ...] = ("float32",)  # of the input, then of the epilogue's operands
    result: str = "float32"
    window: Window | None = None


def schedules_for(stored: GpuFormat, wgmma: bool = False, groups: int | None = None) -> list[Schedule]:
    """Every way to multiply by a format. `groups` is None unless the layer is a convolution."""
    return [schedule for schedule in _SCHEDULES[type(stored)](stored, wgmma) if schedule.takes(groups)]


def _by_rows(stored: Csr | DenseRows, _: bool) -> list[Schedule]:
    return [*(WarpRows(stored, lanes, tokens) for lanes in (32, 8) for tokens in (1, 4)), Direct(stored)]


def _csr(stored: Csr, wgmma: bool) -> list[Schedule]:
    return [Subwarps(stored), *([] if stored.split else _by_rows(stored, wgmma))]


def _deltas(stored: Deltas, _: bool) -> list[Schedule]:
    products = [Expanded(stored, each) for each in _dense_tiles(Fragments(half=stored.half))]
    return [*products[::2], DeltaRows(stored, 8, 32), DeltaRows(stored, 32, 16)]


def _blocks(stored: Blocks, _: bool) -> list[Schedule]:
    warps = (2, 2) if stored.rows > 16 else (1, 4)
    tiles = [TensorCores(stored, stored.rows, tokens, warps, 3) for tokens in (128, 32)]
    return [*tiles, TensorCores(stored, stored.rows, 8, (stored.rows // 16, 1), 6)]


def _bitmask(stored: Bitmask, _: bool) -> list[Schedule]:
    """Expanding is dear, so no two warps expand the same weights."""
    wide = TensorCores(stored, 64, 128 if stored.half else 64, (4, 1), 3)
    return [wide, TensorCores(stored, 64, 32, (4, 1), 4), *_few_tokens(stored)]


def _fragments(stored: Fragments, wgmma: bool) -> list[Schedule]:
    depths = {256: 6 if stored.metadata_words else 4, 128: 4}  # the large tile's ring fills shared memory
    groups = [Warpgroups(stored, rows, 128, (8, 1), depths[rows]) for rows in depths if wgmma and stored.half]
    return [*groups, *_dense_tiles(stored), *_few_tokens(stored), TensorCores(stored, 16, 8, (1, 1), 8)]


def _few_tokens(stored: Fragments) -> list[Schedule]:
    return [
        FewTokens(stored, 32, 16, (2, 1), 3, splits=4),
        FewTokens(stored, 16, 8, (1, 1), 4, splits=4),
        OneToken(stored, 16, 1, (1, 1), 4, splits=4),
    ]


def _dense_tiles(stored: Fragments) -> list[TensorCores]:
    return [
        TensorCores(stored, 128, 128, (2, 2) if stored.half else (2, 4), 3),
        TensorCores(stored, 64, 64, (2, 2), 4),
        TensorCores(stored, 32, 32, (2, 2), 4),
    ]


_SCHEDULES: dict[type[GpuFormat], Callable[[Any, bool], list[Schedule]]] = {
    DenseRows: _by_rows,
    Csr: _csr,
    Deltas: _deltas,
    Blocks: _blocks,
    Bitmask: _bitmask,
    Fragments: _fragments,
    TwoOfFour: _fragments,
}


def layer_function(product: Product, dispatch: Dispatch, arrays: Arrays) -> tirx.PrimFunc:
    """f(input, operands..., constants..., arrays..., extent, tokens, the window's open sizes..., result)."""
    stored = dispatch[0][0].format
    key = (replace(product, epilogue=()), [step.key for step in product.epilogue], dispatch, stored.codes)
    with tir.function(stored.name.replace(":", "_"), key) as function:
        activations = device.argument(function, "activations", product.dtypes[0])
        steps = bind_steps(function, product.epilogue, product.dtypes[1:])
        packed = {name: device.argument(function, name, array.dtype) for name, array in arrays.items()}
        weights = Weights(stored, packed, device.narrow(function.integer("extent")))
        count = function.integer("tokens")
        with tir.when(count > _MOST_TOKENS):
            tir.fail("a layer has {} tokens or pixels, which is more than its CUDA kernel can count", count)
        tokens = device.narrow(count)
        window = product.window and _bind_window(function, product.window)
        result = device.argument(function, "result", product.result)

        source = Source(activations, tokens, product.inputs, window)
        sink = Sink(result, tokens, product.outputs, steps, math.prod(window.result) if window else None)
        _dispatch(dispatch, source, weights, with_norms(sink))
    return function.built


def _bind_window(function: tir.Function, window: Window) -> Window:
    def bind(name: str, sizes: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(device.narrow(function.integer(name)) if size is None else size for size in sizes)

    return replace(
        window, image=bind("image", window.image), result=bind("pixels", window.result), pads=bind("pad", window.pads)
    )


def _dispatch(dispatch: Dispatch, source: Source, weights: Weights, sink: Sink) -> None:
    (schedule, limit), rest = dispatch[0], dispatch[1:]
    if rest:
        tir.either(
            source.tokens <= limit,
            lambda: schedule.emit(source, weights, sink),
            lambda: _dispatch(rest, source, weights, sink),
        )
    else:
        schedule.emit(source, weights, sink)
