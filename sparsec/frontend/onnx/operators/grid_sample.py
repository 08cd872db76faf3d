"""GridSample, for images of any rank."""

import functools
import itertools
from operator import add, mul

from tvm import te, tirx

from sparsec.errors import ModelError
from sparsec.frontend.onnx import interpolation
from sparsec.frontend.onnx.node import Node
from sparsec.frontend.onnx.operators.slicing import row_of
from sparsec.frontend.onnx.registry import MICROSOFT, operator
from sparsec.frontend.onnx.sizes import same, spell_shape
from sparsec.frontend.onnx.terms import Term
from sparsec.frontend.onnx.values import Value, is_float
from sparsec.ir import Size


@operator("GridSample")
@operator("GridSample", domain=MICROSOFT)
def grid_sample(node: Node) -> Value:
    graph, (batch, channels, *image) = node.graph, node.shape(0)
    rank, places = len(image), node.shape(1)[1:-1]
    if not 0 < rank == len(places) or not same(node.shape(1)[-1], rank):
        raise ModelError(f"has a grid of {spell_shape(node.shape(1))} for an image of {spell_shape(node.shape(0))}")
    if not is_float(node.value(0)):
        return NotImplemented
    grid = graph.cast(graph.expect(node.value(1), [batch, *places, rank], "a grid"), node.dtype(0))
    tables = []
    for axis, size in enumerate(image):
        graph.facts.require(size >= 1, "an image that is not empty")
        tables += _taps(node, Term(graph, row_of(graph, grid, rank + 1, rank - 1 - axis)), size)

    def element(index: list[tirx.Expr], source: te.Tensor, *tables: te.Tensor) -> tirx.Expr:
        def term(taps: tuple[int, ...]) -> tirx.Expr:
            entries = [table(taps[at // 2], index[0], *index[2:]) for at, table in enumerate(tables)]
            return functools.reduce(mul, entries[1::2], source(*index[:2], *entries[::2]))

        return functools.reduce(add, map(term, itertools.product(range(int(tables[0].shape[0])), repeat=rank)))

    tensors = [node.tensor(0), *(graph.tensor(table.value) for table in tables)]
    return graph.generate("grid_sample", graph.settle([batch, channels, *places]), element, *tensors)


def _taps(node: Node, fractions: Term, size: Size) -> list[Term]:
    """The places and the weights along one axis."""
    mode = node.choice("mode", ("linear", "nearest", "cubic", "bilinear", "bicubic")).removeprefix("bi")
    padding = node.choice("padding_mode", ("zeros", "border", "reflection"))
    length = Term.of_size(node.graph, size, node.dtype(0))
    margin = 0.0 if node.attribute("align_corners", 0) else 0.5
    span = length - (1 - 2 * margin)
    coordinates = (fractions + 1) / 2 * span - margin
    if mode == "nearest":
        places = Term(node.graph, node.convert("Round", coordinates.value)).reshape([1, *coordinates.shape])
        weights = Term(
            node.graph, node.graph.broadcast_to(Term.of_size(node.graph, 1, node.dtype(0)).value, places.shape)
        )
    else:
        taps = interpolation.surround(coordinates, mode, interpolation.REACH[mode], -0.75)
        places, weights = taps.places, taps.weights
    if padding == "zeros":
        weights = interpolation.inside(places, size).choose(weights, 0)
    elif padding == "reflection":
        period = (2 * span).apply("maximum", 1)
        phase = places + margin - ((places + margin) / period).apply("floor") * period
        places = phase.apply("minimum", period - phase) - margin
    return [interpolation.clamped(places, size), weights]
