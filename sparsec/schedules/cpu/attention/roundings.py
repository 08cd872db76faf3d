"""The softmax, with the roundings that a statically quantised model has before and after it."""

from collections.abc import Callable, Sequence
from functools import cache

from tvm import tirx

from sparsec.epilogues.requantise import Requantise
from sparsec.ops.quantised import Quantisation, ScoreQuantisation
from sparsec.schedules.tir import Expr, Pointer, function, invoke, let, loop, scratch, splat


def rounded_softmax(
    grids: ScoreQuantisation,
    softmax: Callable[[bool], tirx.PrimFunc],
    scores: Pointer,
    mask: Pointer | None,
    factors: Pointer,
    keys: Expr,
    width: Expr,
    shape: tuple[int, int],
) -> Pointer:
    """Returns the factors that the weights still need. The shape is the chunk's width and a vector's."""
    constants = scratch(4)

    def round_to(sequence: Sequence[Quantisation], first: str, operand: Pointer) -> None:
        for number, grid in enumerate(sequence):
            for at, (value,) in enumerate(Requantise(grid.scale, grid.zero_point, 1).constants):
                constants[at] = splat(float(value), 1)
            invoke(_rounding_routine("plain" if number else first, *shape), scores, operand, constants, keys, width)

    round_to(grids.scores, "plain", factors)
    round_to(grids.masked, "masked", mask or factors)
    invoke(softmax(bool(mask) and not grids.masked), scores, mask or scores, factors, keys, width)
    if not grids.weights:
        return factors
    round_to(grids.weights, "scaled", factors)
    ones = scratch(shape[0])
    ones[0] = splat(1.0, shape[0])
    return ones


@cache
def _rounding_routine(kind: str, chunk: int, lanes: int) -> tirx.PrimFunc:
    with function("attention_rounding", (kind, chunk, lanes)) as f:
        scores, operand, constants = f.pointer("scores"), f.pointer("operand"), f.pointer("constants")
        keys, width = f.integer("keys"), f.integer("width")
        grid = [let(splat(constants[at], lanes)) for at in range(4)]
        with loop(0, width, lanes) as lane, loop(keys) as key:
            value = scores.load(key * chunk + lane, lanes)
            if kind == "masked":
                value += operand.load(key * chunk + lane, lanes)
            elif kind == "scaled":
                value *= operand.load(lane, lanes)
            scores[key * chunk + lane] = Requantise(1, 0, 1).apply(value, grid, ())
    return f.built
