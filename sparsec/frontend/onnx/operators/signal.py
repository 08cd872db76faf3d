"""Fourier transforms and the mel filter bank."""

import numpy as np
from tvm import te, tirx

from sparsec.errors import ModelError
from sparsec.frontend.onnx import fourier
from sparsec.frontend.onnx.axes import normalised
from sparsec.frontend.onnx.graph import select_entry
from sparsec.frontend.onnx.node import Node
from sparsec.frontend.onnx.operators.creation import count_up
from sparsec.frontend.onnx.operators.slicing import padded, part
from sparsec.frontend.onnx.registry import operator
from sparsec.frontend.onnx.sizes import all_of, choose, equal, expression, product, spell, spell_shape
from sparsec.frontend.onnx.terms import Term
from sparsec.frontend.onnx.values import Value, dtype_named, dtype_of
from sparsec.ir import Size


@operator("DFT")
def dft(node: Node) -> Value:
    graph, shape = node.graph, node.shape(0)[:-1]
    inverse, onesided = node.attribute("inverse", 0), node.attribute("onesided", 0)
    (axis,) = normalised(graph, node.sizes(2, "axis", [1 if node.opset < 20 else -2]), len(shape) + 1)
    graph.facts.require(axis < len(shape), "an axis other than the last, which holds real and imaginary parts")
    outer, inner, given = graph.settle(
        [
            product(choose(axis > position, size, 1) for position, size in enumerate(shape)),
            product(choose(axis < position, size, 1) for position, size in enumerate(shape)),
            select_entry(shape, axis),
        ]
    )
    length = _positive(node, 1, 2 * (given - 1) if inverse and onesided else given, "length")
    parts = _parts(node)
    signal = graph.transpose(graph.reshape(node.value(0), [outer, given, inner, parts]), [3, 1, 0, 2])
    signal = fourier.with_length(_complex(Term(graph, signal).reshape([parts, given, outer * inner])), length)
    if inverse and onesided:  # each frequency stands for its mirror image too, whose part in the result is the same
        doubled = Term(graph, count_up(graph, length)).reshape([length, 1]) * 2
        whole = Term.of_size(graph, length, "int64")
        signal *= (((doubled < whole) & (doubled > 0)).cast("int64") + (doubled <= whole).cast("int64")).cast(
            node.dtype(0)
        )
    result = fourier.transform(signal, 1 if inverse else -1)
    if inverse:
        result /= Term.of_size(graph, length, node.dtype(0))
    if onesided:
        result = Term(graph, part(graph, result.value, 0, 0, 1)) if inverse else _lower_half(result)
    result = result if inverse else _with_a_phase(node, result, signal)
    parts, count, _ = result.shape
    ordered = _parts_last(
        Term(graph, graph.transpose(result.reshape([parts, count, outer, inner]).value, [0, 2, 1, 3]))
    )
    return graph.reshape(ordered, [*(choose(equal(axis, at), count, size) for at, size in enumerate(shape)), parts])


@operator("STFT")
def stft(node: Node) -> Value:
    graph, shape = node.graph, node.shape(0)
    if len(shape) not in (2, 3):
        raise ModelError(f"needs a signal of [batch, samples, 1 or 2], but is given {spell_shape(shape)}")
    (batch, samples), parts = shape[:2], _parts(node) if len(shape) == 3 else 1
    hop = _positive(node, 1, 1, "step")
    length = _positive(node, 3, node.shape(2)[0] if node.has(2) else samples, "frame length")
    graph.facts.require(samples >= length, f"a signal that holds a frame of {spell(length)} samples")
    (frames,) = graph.settle([(samples - length) // hop + 1])

    def element(index: list[tirx.Expr], source: te.Tensor, hop: tirx.Expr) -> tirx.Expr:
        return source(index[2], index[3] * hop + index[1], index[0])

    source = graph.conform(node.tensor(0), [batch, samples, parts])
    framed = graph.generate("frames", [parts, length, batch, frames], element, source, expression(hop))
    signal = Term(graph, framed).reshape([parts, length, batch * frames])
    if node.has(2):
        signal *= graph.reshape(graph.expect(node.value(2), [length], "a window"), [length, 1])
    result = fourier.transform(_complex(signal), -1)
    result = _with_a_phase(node, _lower_half(result) if node.attribute("onesided", 1) else result, signal)
    return graph.reshape(
        _parts_last(Term(graph, graph.transpose(result.value, [0, 2, 1]))), [batch, frames, result.shape[1], 2]
    )


def _positive(node: Node, index: int, default: Size, what: str) -> Size:
    (size,) = node.sizes(index, default=[default])
    node.graph.facts.require(size >= 1, f"a positive {what}")
    return node.graph.settle([size])[0]


def _parts(node: Node) -> Size:
    parts = node.shape(0)[-1]
    need = f"1 or 2 numbers on its last axis, for a real or a complex signal, but is given {spell(parts)}"
    node.graph.facts.require(all_of([parts >= 1, parts <= 2]), need)
    return parts


def _complex(signal: Term) -> Term:
    graph, (parts, *rest) = signal.graph, signal.shape
    zero = np.zeros((), dtype_of(signal.value))
    return Term(graph, padded(graph, signal.value, [0, 0, 0], [2 - parts, 0, 0], "constant", zero)).reshape([2, *rest])


def _parts_last(signal: Term) -> Value:
    """Done together with another transposition, this would leave no two long axes to make square tiles of."""
    parts, *rest = signal.shape
    return signal.graph.transpose(signal.reshape([parts, product(rest)]).value, [1, 0])


def _lower_half(spectrum: Term) -> Term:
    return Term(spectrum.graph, part(spectrum.graph, spectrum.value, 1, 0, spectrum.shape[1] // 2 + 1))


def _with_a_phase(node: Node, spectrum: Term, signal: Term) -> Term:
    """An imaginary part of exactly 0 becomes positive, by far less than a rounding error.

    PyTorch exports atan2 in a form that gives -pi on the negative axis and NaN at the origin. onnxruntime's rounding
    errors hide that, and a vocoder such as Kokoro depends on it.
    """
    graph = node.graph
    largest = Term(graph, node.convert("ReduceMax", signal.apply("abs").value, np.array([0, 1])))
    nudges = largest * np.array([0, 2.0**-40], node.dtype(0)).reshape(2, 1, 1)
    return spectrum.apply("equal", 0).choose(nudges, spectrum)


@operator("MelWeightMatrix")
def mel_weights(node: Node) -> Value:
    """Triangles between whole frequency bins."""
    graph = node.graph
    bands, length = _positive(node, 0, 1, "number of bands"), _positive(node, 1, 1, "length")
    rate, *edges = (Term(graph, node.value(index)).reshape([]).cast("float64") for index in (2, 3, 4))
    low, high = ((edge / 700 + 1).apply("log") for edge in edges)
    step = (high - low) / Term.of_size(graph, bands + 2, "float64")
    hertz = ((Term(graph, count_up(graph, bands + 2)).cast("float64") * step + low).apply("exp") - 1) * 700
    corners = (Term.of_size(graph, length + 1, "float64") * hertz / rate).apply("floor")
    left, centre, right = (Term(graph, part(graph, corners.value, 0, start, bands)) for start in range(3))
    bins = Term(graph, count_up(graph, length // 2 + 1)).cast("float64")
    bins = bins.reshape([*bins.shape, 1])
    rising, falling = (
        (bins - left) / (centre - left).apply("maximum", 1),
        (right - bins) / (right - centre).apply("maximum", 1),
    )
    weights = (bins < centre).choose(rising, (bins > centre).choose(falling, 1)).apply("maximum", 0)
    return weights.cast(dtype_named(node.attribute("output_datatype", 1))).value
