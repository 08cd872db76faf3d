"""Resize, one axis at a time. Each has a table of source places and weights, which is constant when it can be.

Coordinates are computed in float32, as onnxruntime does, so that both round a tie the same way. Like onnxruntime,
it leaves alone an axis whose scale is 1, and an image whose shape stays the same.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from operator import add

import numpy as np
from tvm import te, tirx

from sparsec.errors import ModelError
from sparsec.frontend.onnx import interpolation
from sparsec.frontend.onnx.graph import Graph
from sparsec.frontend.onnx.node import Node, from_front
from sparsec.frontend.onnx.operators.creation import count_up
from sparsec.frontend.onnx.operators.slicing import row_of
from sparsec.frontend.onnx.registry import operator
from sparsec.frontend.onnx.sizes import all_of, any_of, choose, equal, most, product, same
from sparsec.frontend.onnx.terms import Term
from sparsec.frontend.onnx.values import Value, dense, is_constant, is_float
from sparsec.ir import Size

_TRANSFORMS = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
)
_ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
_MOST_UNROLLED = 8  # taps
_TIE = 1e-6  # onnxruntime takes a coordinate that is this near the middle of two samples for a tie


@dataclass(frozen=True)
class _Axis:
    number: int
    old: Size
    new: Size
    scale: Term
    region: tuple[Term, Term] | None  # its ends, as fractions of the image


@operator("Resize", "Upsample")
def resize(node: Node) -> Value:
    graph, value = node.graph, node.value(0)
    mode = node.choice("mode", ("nearest", "linear", "cubic", "bilinear")).removeprefix("bi")
    axes = [axis for axis in _axes(node) if not (is_constant(axis.scale.value) and axis.scale.value == 1)]
    if (copied := graph.facts.decide(all_of(equal(axis.old, axis.new) for axis in axes))) is True:
        return value
    if mode == "nearest" and (factors := _repeats(node, axes)):
        return _repeat(graph, value, factors)
    if mode != "nearest" and not is_float(value):
        value = graph.cast(value, "float32")
    # The inner axes need a gather, so they are resized while the image is at its smallest.
    growing = all(graph.facts.decide(axis.new < axis.old) is not True for axis in axes)
    outside = []
    for axis in sorted(axes, key=lambda axis: axis.number, reverse=growing):
        graph.facts.require(any_of([axis.old >= 1, equal(axis.new, 0)]), "an image that is not empty")
        places = Term(graph, count_up(graph, axis.new)).cast("float32")
        kept = axis.scale.apply("equal", 1) | Term.of_size(graph, choose(copied, 1, 0), "bool")
        coordinates = kept.choose(places, _coordinates(node, axis, places))
        if mode == "nearest":
            places = interpolation.clamped(_rounded(node, axis, coordinates), axis.old).reshape([1, axis.new])
            value = _resample(graph, value, axis.number, places, None)
        else:
            value = _filter(node, value, axis, coordinates, mode)
        if axis.region:
            beyond = (coordinates < 0) | (coordinates > Term.of_size(graph, axis.old - 1))
            outside.append(beyond.reshape([axis.new, *[1] * (node.rank(0) - axis.number - 1)]))
    for flags in outside:
        value = flags.choose(node.attribute("extrapolation_value", 0.0), value).value
    if mode != "nearest" and not is_float(node.value(0)):
        limits = np.iinfo(node.dtype(0))
        value = Term(graph, node.convert("Round", value)).clip(limits.min, limits.max).cast(node.dtype(0)).value
    return value


def _is_legacy(node: Node) -> bool:
    return node.type == "Upsample" or node.opset < 11


def _transform(node: Node) -> str:
    return "asymmetric" if _is_legacy(node) else node.choice("coordinate_transformation_mode", _TRANSFORMS)


def _repeats(node: Node, axes: Sequence[_Axis]) -> dict[int, int]:
    """For each axis, how often each sample is repeated, if that is all that nearest sampling does."""
    rounding = "floor" if _is_legacy(node) else node.choice("nearest_mode", _ROUNDINGS)
    centred = _transform(node) in _TRANSFORMS[:3] and rounding.startswith("round")
    if not (centred or (_transform(node) in ("asymmetric", "tf_half_pixel_for_nn") and rounding == "floor")):
        return {}
    scales = {axis.number: float(axis.scale.value) if is_constant(axis.scale.value) else 0.0 for axis in axes}
    whole = all(scale >= 1 and scale.is_integer() for scale in scales.values())
    return {number: int(scale) for number, scale in scales.items()} if whole else {}


def _repeat(graph: Graph, value: Value, factors: dict[int, int]) -> Value:
    pairs = [(size, factors.get(axis, 1)) for axis, size in enumerate(graph.shape(value))]
    spaced = graph.reshape(value, [n for size, _ in pairs for n in (size, 1)])
    return graph.reshape(graph.broadcast_to(spaced, [n for pair in pairs for n in pair]), [a * b for a, b in pairs])


def _axes(node: Node) -> list[_Axis]:
    graph, shape = node.graph, node.shape(0)
    numbers = [from_front(axis, len(shape)) for axis in node.attribute("axes", range(len(shape)))]
    old = [shape[number] for number in numbers]
    if len(set(numbers)) < len(numbers):
        raise ModelError("names an axis twice")
    if node.has(3) and not same(product(node.shape(3)), 0):
        new = node.extents(3)
        graph.facts.require(len(new) == len(old), f"a size for each of its {len(old)} axes")
        new, scales = _keep_aspect(node, old, new)
    else:
        listed = node.attribute("scales", None)
        given = node.value(1 if _is_legacy(node) else 2) if listed is None else np.array(listed, np.float32)
        scales = _entries(graph, given, len(old), "scales")
        new = [_scaled(graph, *pair) for pair in zip(old, scales, strict=True)]
    regions: Sequence[tuple[Term, Term] | None] = [None] * len(old)
    if _transform(node) == "tf_crop_and_resize":
        ends = _entries(graph, node.value(1), 2 * len(old), "ends in its roi")
        regions = list(zip(ends, ends[len(old) :], strict=False))
    return [_Axis(*entry) for entry in zip(numbers, old, graph.settle(new), scales, regions, strict=True)]


def _entries(graph: Graph, vector: Value, count: int, what: str) -> list[Term]:
    graph.facts.unify(product(graph.shape(vector)), count, f"{count} {what}")
    vector = graph.reshape(graph.cast(vector, "float32"), [count])
    return [Term(graph, row_of(graph, vector, 0, index)) for index in range(count)]


def _keep_aspect(node: Node, old: list[Size], new: list[Size]) -> tuple[list[Size], list[Term]]:
    graph, policy = node.graph, node.choice("keep_aspect_ratio_policy", ("stretch", "not_larger", "not_smaller"))
    scales = [
        Term.of_size(graph, 1) if same(before, after) else Term.of_size(graph, after) / Term.of_size(graph, before)
        for before, after in zip(old, new, strict=True)
    ]
    if policy == "stretch":
        return new, scales
    pick = "minimum" if policy == "not_larger" else "maximum"
    scale = functools.reduce(lambda first, second: first.apply(pick, second), scales)
    return [_whole(scale * Term.of_size(graph, size) + 0.5) for size in old], [scale] * len(old)


def _scaled(graph: Graph, size: Size, scale: Term) -> Size:
    if is_constant(scale.value):
        factor = float(dense(scale.value))
        graph.facts.require(0 < factor < np.inf, "positive scales")
        above, below = factor.as_integer_ratio()
        if below <= 256:  # exact in float32, so the new size can stay symbolic
            return size * above // below
    return _whole(scale * Term.of_size(graph, size))


def _whole(term: Term) -> Size:
    return most(term.graph.sizes(term.cast("int64").value)[0], 0)


def _coordinates(node: Node, axis: _Axis, x: Term) -> Term:
    """Where each new sample lies among the old ones."""
    graph, transform = node.graph, _transform(node)
    old, new = (Term.of_size(graph, size) for size in (axis.old, axis.new))
    if transform == "asymmetric":
        return x / axis.scale
    if transform == "tf_half_pixel_for_nn":
        return (x + 0.5) / axis.scale
    if transform == "align_corners":
        return x * (old - 1) / (new - 1).apply("maximum", 1)
    if axis.region:
        start, end = axis.region
        spread = start * (old - 1) + x * (end - start) * (old - 1) / (new - 1).apply("maximum", 1)
        return (new > 1).choose(spread, 0.5 * (start + end) * (old - 1))
    if transform == "half_pixel_symmetric":  # the one that onnxruntime finishes in float64
        offset, x, scale = (term.cast("float64") for term in (old / 2 * (1 - new / (axis.scale * old)), x, axis.scale))
        return (offset + (x + 0.5) / scale - 0.5).cast("float32")
    centred = (x + 0.5) / axis.scale - 0.5
    return (new > 1).choose(centred, 0) if transform == "pytorch_half_pixel" else centred


def _rounded(node: Node, axis: _Axis, coordinates: Term) -> Term:
    if _is_legacy(node):
        return (axis.scale < 1).choose(coordinates.apply("ceil"), coordinates.apply("floor"))
    rounding = node.choice("nearest_mode", _ROUNDINGS)
    if not rounding.startswith("round"):
        return coordinates.apply(rounding)
    below = coordinates.apply("floor")
    past_middle = coordinates - below - 0.5
    return (past_middle > _TIE if rounding == "round_prefer_floor" else past_middle >= -_TIE).choose(below + 1, below)


def _filter(node: Node, value: Value, axis: _Axis, coordinates: Term, mode: str) -> Value:
    graph, reach, narrowing = node.graph, interpolation.REACH[mode], None
    if node.attribute("antialias", 0):
        narrowing = axis.scale.apply("minimum", 1)
        reach = _whole((reach / narrowing).apply("ceil"))
    taps = interpolation.surround(coordinates, mode, reach, node.attribute("cubic_coeff_a", -0.75), narrowing)
    weights = taps.weights
    if excluding := node.attribute("exclude_outside", 0):
        weights = interpolation.inside(taps.places, axis.old).choose(weights, 0)
    if excluding or narrowing:
        total = Term(graph, node.convert("ReduceSum", weights.value, np.array([0])))
        weights /= total.apply("equal", 0).choose(1, total)
    weights = weights.cast("float64" if node.dtype(0) == "float64" else "float32")
    return _resample(graph, value, axis.number, interpolation.clamped(taps.places, axis.old), weights)


def _resample(graph: Graph, value: Value, axis: int, places: Term, weights: Term | None) -> Value:
    """Both tables are [taps, new size]."""
    shape, (count, size) = graph.shape(value), places.shape

    def element(index: list[tirx.Expr], source: te.Tensor, places: te.Tensor, *weights: te.Tensor) -> tirx.Expr:
        def term(tap: Size) -> tirx.Expr:
            sample = source(*index[:axis], places(tap, index[axis]), *index[axis + 1 :])
            return sample * weights[0](tap, index[axis]) if weights else sample

        if isinstance(count, int) and count <= _MOST_UNROLLED:
            return functools.reduce(add, map(term, range(count)))
        tap = te.reduce_axis((0, places.shape[0]))
        return te.sum(term(tap.var), axis=tap)

    tables = [graph.expect(table.value, [count, size], "a table") for table in (places, weights) if table]
    return graph.generate("resize", [*shape[:axis], size, *shape[axis + 1 :]], element, graph.tensor(value), *tables)
