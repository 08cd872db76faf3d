"""Which samples surround a coordinate, and how much each one counts. Resize and GridSample share this."""

from dataclasses import dataclass

import numpy as np

from sparsec.frontend.onnx.operators.creation import count_up
from sparsec.frontend.onnx.terms import Term
from sparsec.frontend.onnx.values import dtype_of
from sparsec.ir import Size

REACH = {"linear": 1, "cubic": 2}  # of a filter, in samples to each side


@dataclass(frozen=True)
class Taps:
    """Both are [taps, *the coordinates' shape]."""

    places: Term  # whole numbers, still as floats, and possibly outside the image
    weights: Term


def surround(coordinates: Term, mode: str, reach: Size, sharpness: float, narrowing: Term | None = None) -> Taps:
    """`sharpness` is the cubic filter's coefficient. A `narrowing` below 1 stretches the filter over more samples."""
    graph, shape = coordinates.graph, coordinates.shape
    offsets = Term(graph, count_up(graph, 2 * reach)) - Term.of_size(graph, reach - 1, "int64")
    offsets = offsets.cast(dtype_of(coordinates.value)).reshape([*offsets.shape, *[1] * len(shape)])
    places = coordinates.apply("floor") + offsets
    x = (places - coordinates).apply("abs")
    x = x if narrowing is None else x * narrowing
    if mode == "linear":
        return Taps(places, (1 - x).apply("maximum", 0))
    near = ((sharpness + 2) * x - (sharpness + 3)) * x * x + 1
    far = (((x - 5) * x + 8) * x - 4) * sharpness
    return Taps(places, (x <= 1).choose(near, (x < 2).choose(far, 0)))


def inside(places: Term, size: Size) -> Term:
    return (places >= 0) & (places < Term.of_size(places.graph, size, dtype_of(places.value)))


def clamped(places: Term, size: Size) -> Term:
    """As int64 indices that are safe to load from, whatever the coordinates were."""
    finite = (places > -np.inf).choose(places.clip(-1, 2**40), 0)
    return finite.cast("int64").clip(0, Term.of_size(places.graph, size - 1, "int64"))
