"""The roundings that a statically quantised model has before and after its softmax."""

from collections.abc import Sequence

from sparsec.epilogues.requantise import Requantise
from sparsec.hardware import Cpu
from sparsec.ops.quantised import Quantisation
from sparsec.schedules.tir import Expr, Function, Pointer, invoke, kernel, let, loop, scratch, splat


def round_scores(
    grids: Sequence[Quantisation], scores: Pointer, factors: Pointer | None, keys: Expr, width: Expr, cpu: Cpu
) -> None:
    """To each grid in turn, after multiplying each query's scores by its factor."""
    for number, grid in enumerate(grids):
        constants = scratch(4)
        for at, (value,) in enumerate(Requantise(grid.scale, grid.zero_point, 1).constants):
            constants[at] = splat(float(value), 1)
        routine = _rounding_routine(factors is not None and not number, cpu.lanes)
        invoke(routine, scores, factors or constants, constants, keys, width)


@kernel("attention_rounding")
def _rounding_routine(f: Function, scaled: bool, lanes: int) -> None:
    scores, factors, constants = f.pointer("scores"), f.pointer("factors"), f.pointer("constants")
    keys, width = f.integer("keys"), f.integer("width")
    grid = [let(splat(constants[at], lanes)) for at in range(4)]
    with loop(0, width, lanes) as lane, loop(keys) as key:
        value = scores.load(key * width + lane, lanes)
        value = value * factors.load(lane, lanes) if scaled else value
        scores[key * width + lane] = Requantise(1, 0, 1).apply(value, grid, ())
