"""The random operators. With a seed, every opened module gives the same sequence of results."""

import functools
from collections.abc import Sequence

import numpy as np
from tvm import relax, te, tirx

from sparsec import ir
from sparsec.errors import ModelError
from sparsec.frontend.onnx import randomness
from sparsec.frontend.onnx.node import Node
from sparsec.frontend.onnx.operators.slicing import part
from sparsec.frontend.onnx.registry import operator
from sparsec.frontend.onnx.sizes import all_of, product, spell_shape
from sparsec.frontend.onnx.terms import Term
from sparsec.frontend.onnx.values import Value, dtype_named, held
from sparsec.ir import Size
from sparsec.ops.sizes import Draw


@operator(*randomness.UNIFORM)
def uniform(node: Node) -> Value:
    low, high = node.attribute("low", 0.0), node.attribute("high", 1.0)
    values = _fractions(node, _shape(node)).cast(_dtype(node)) * (high - low) + low
    below = np.nextafter(np.array(high, _dtype(node)), np.array(low, _dtype(node)))
    return (values.apply("minimum", np.asarray(below)) if low < high else values).value  # rounding could reach `high`


@operator(*randomness.NORMAL)
def normal(node: Node) -> Value:
    """Box and Muller's transform."""
    first, second = (_fractions(node, _shape(node), use).cast(_dtype(node)) for use in (0, 1))
    standard = ((1 - first).apply("log") * -2).apply("sqrt") * (second * (2 * np.pi)).apply("cos")
    return (standard * node.attribute("scale", 1.0) + node.attribute("mean", 0.0)).value


@operator("Bernoulli")
def bernoulli(node: Node) -> Value:
    return (_fractions(node, node.shape(0)).cast(node.dtype(0)) < node.value(0)).cast(_dtype(node)).value


@operator("Multinomial")
def multinomial(node: Node) -> Value:
    """A sample is the number of classes whose running share is no larger than a fraction."""
    graph, count = node.graph, node.attribute("sample_size", 1)
    if node.rank(0) != 2 or count < 1:
        raise ModelError(f"cannot take {count} samples from logits of {spell_shape(node.shape(0))}")
    batch, classes = node.shape(0)
    graph.facts.require(classes >= 1, "at least one class")
    shares = node.convert("Softmax", node.value(0))
    running = node.convert("CumSum", graph.cast(shares, "float64"), np.array(1))
    marks = _fractions(node, [batch, count]).cast("float64") * part(graph, running, 1, classes - 1, 1)

    def element(index: list[tirx.Expr], running: te.Tensor, marks: te.Tensor) -> tirx.Expr:
        earlier = te.reduce_axis((0, running.shape[1] - 1))
        return te.sum((running(index[0], earlier.var) <= marks(*index)).astype("int32"), axis=earlier)

    samples = graph.generate("multinomial", [batch, count], element, graph.tensor(running), graph.tensor(marks.value))
    return graph.cast(samples, dtype_named(node.attribute("dtype", 6)))


def _shape(node: Node) -> list[Size]:
    shape = node.shape(0) if node.inputs else node.attribute("shape")
    node.graph.facts.require(all_of(size >= 0 for size in shape), "sizes that are not negative")
    return shape


def _dtype(node: Node) -> str:
    if number := node.attribute("dtype", 0):
        return held(dtype_named(number))
    return node.dtype(0) if node.inputs else "float32"


def _fractions(node: Node, shape: Sequence[Size], use: int = 0) -> Term:
    """float32, evenly spread from 0 to just below 1."""
    graph, salt = node.graph, randomness.salt_of(node.proto, use)
    draw = graph.facts.variable("draw", measured=True)
    drawn = ir.call(Draw(seeded=randomness.seed_of(node.proto) is not None), [], relax.ShapeType(ndim=1))
    graph.builder.match_cast(graph.emit(drawn), relax.ShapeType([draw]))

    def element(index: list[tirx.Expr], draw: tirx.Expr) -> tirx.Expr:
        halves = draw.astype("uint32"), (draw >> 32).astype("uint32")
        word = functools.partial(tirx.const, dtype="uint32")
        bits = randomness.random_bits(index[0].astype("uint32"), halves, salt, word)
        return bits.astype("int32").astype("float32") * tirx.const(2.0**-randomness.FRACTION_BITS, "float32")

    return Term(graph, graph.generate("random", graph.settle([product(shape)]), element, draw)).reshape(shape)
