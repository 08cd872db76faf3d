"""Matrix products."""

import math
import string

import numpy as np
from tvm import relax

from sparsec.errors import ModelError
from sparsec.frontend.onnx import weights
from sparsec.frontend.onnx.graph import Graph
from sparsec.frontend.onnx.node import Node
from sparsec.frontend.onnx.registry import operator
from sparsec.frontend.onnx.sizes import spell, spell_shape
from sparsec.frontend.onnx.values import Value, dense, dtype_of, is_constant, is_float, is_sparse

_LARGEST_FOLDED_PRODUCT = 1 << 28  # elements; a low-rank update of a weight is larger than its factors


@operator("MatMul")
def matmul(node: Node) -> Value:
    return multiply(node, *node.values())


def multiply(node: Node, left: Value, right: Value, scale: float = 1.0, inputs: tuple[int, int] = (0, 1)) -> Value:
    """`scale * left @ right`. The operands derive from the node's inputs with these indices."""
    graph = node.graph
    if not (graph.shape(left) and graph.shape(right)):
        raise ModelError("cannot multiply scalars")
    first = is_constant(left)
    constant, value = (left, right) if first else (right, left)
    if is_constant(value) or not weights.is_weight(constant):
        return scaled(graph, plain_product(graph, left, right), scale)
    own, rest = (scale, 1.0) if is_float(constant) else (1.0, scale)
    return scaled(graph, weighted(graph, value, weights.stored(node, inputs[not first], constant, own), first), rest)


def weighted(graph: Graph, value: Value, weight: relax.Expr, first: bool) -> Value:
    """`value @ weight`, or with the weight first."""
    shape, own, order = graph.shape(value), graph.shape(weight), -1 if first else 1
    if math.prod(own[:-2]) > 1:
        return plain_product(graph, *(value, weight)[::order])
    axis, inputs = (-min(len(shape), 2), own[-1]) if first else (-1, own[-2:][0])
    need = f"{inputs} input features to match its weight, but is given {spell(shape[axis])}"
    shape[axis] = graph.facts.unify(shape[axis], inputs, need)
    tensor = graph.tensor(graph.reshape(value, shape))
    graph.facts.require(dtype_of(tensor) == dtype_of(weight), "operands of one type")
    return graph.emit(relax.op.matmul(*(tensor, weight)[::order]))


def swap_last(graph: Graph, value: Value) -> Value:
    rank = len(graph.shape(value))
    return graph.transpose(value, [*range(rank - 2), rank - 1, rank - 2]) if rank > 1 else value


def scaled(graph: Graph, value: Value, scale: float) -> Value:
    if scale == 1:
        return value
    working = value if is_float(value) else graph.cast(value, "float64")
    return graph.cast(graph.apply("multiply", working, scale), dtype_of(value))


def plain_product(graph: Graph, left: Value, right: Value) -> Value:
    """`left @ right`."""
    first, second = graph.shape(left), graph.shape(right)
    need = f"operands that can be multiplied, but is given {spell_shape(first)} and {spell_shape(second)}"
    graph.facts.require(dtype_of(left) == dtype_of(right), "operands of one type")
    inner = graph.facts.unify(first[-1], second[-2:][0], need)
    batch = graph.broadcast_shapes([first[:-2], second[:-2]])
    rows, columns = first[-2:-1], second[-1:] if len(second) > 1 else []
    if is_constant(left) and is_constant(right) and math.prod(batch + rows + columns) <= _LARGEST_FOLDED_PRODUCT:
        if is_sparse(left) and is_sparse(right) and len(first) == len(second) == 2:
            return (left @ right).tocoo()
        return np.asarray(dense(left) @ dense(right))
    operands = []
    for value, own, matrix in ((left, first, [*rows, inner]), (right, second, [inner, *columns])):
        matrix = graph.settle(matrix)
        operands.append(graph.stretch(graph.conform(graph.tensor(value), own[:-2] + matrix), batch + matrix))
    return graph.emit(relax.op.matmul(*operands))


@operator("Gemm")
def gemm(node: Node) -> Value:
    graph = node.graph
    if (node.rank(0), node.rank(1)) != (2, 2):
        if node.opset >= 29:
            return NotImplemented
        raise ModelError(
            f"needs two matrices, but is given {spell_shape(node.shape(0))} and {spell_shape(node.shape(1))}"
        )
    left, right = (
        swap_last(graph, node.value(index)) if node.attribute(flag, 0) else node.value(index)
        for index, flag in enumerate(("transA", "transB"))
    )
    result = multiply(node, left, right, node.attribute("alpha", 1.0))
    beta = node.attribute("beta", 1.0)
    if not node.has(2) or beta == 0:
        return result
    bias, columns = scaled(graph, node.value(2), beta), graph.shape(result)[-1]
    if is_constant(bias) and isinstance(columns, int) and bias.shape in ((), (1,), (1, 1), (1, columns)):
        bias = np.broadcast_to(dense(bias).reshape(-1), columns)
    return graph.apply("add", result, bias)


@operator("Einsum")
def einsum(node: Node) -> Value:
    """As transposes, sums and matrix products, so that a constant matrix among the operands becomes a layer."""
    graph = node.graph
    terms, output = _parse(node)
    value, labels = _diagonal(node, node.value(0), terms[0])
    for index in range(1, len(terms)):
        needed = set(output).union(*terms[index + 1 :])
        other, others = _diagonal(node, node.value(index), terms[index])
        value, labels = _sum_out(node, value, labels, needed | set(others))
        other, others = _sum_out(node, other, others, needed | set(labels))
        value, labels = _contract(node, (value, labels), (other, others), needed, index)
    value, labels = _sum_out(node, value, labels, set(output))
    return graph.transpose(value, [labels.index(label) for label in output])


def _parse(node: Node) -> tuple[list[str], str]:
    """The axes that an ellipsis stands for are labelled with digits."""
    equation = node.attribute("equation").replace(" ", "")
    left, arrow, output = equation.partition("->")
    terms = left.split(",")
    if len(terms) != len(node.inputs):
        raise ModelError(f"has {len(node.inputs)} inputs for the equation {equation!r}")
    hidden = [node.rank(index) - len(term) + 3 if "..." in term else 0 for index, term in enumerate(terms)]
    digits = string.digits[: max(hidden)]
    terms = [term.replace("...", digits[len(digits) - count :]) for term, count in zip(terms, hidden, strict=True)]
    if not arrow:
        output = "..." + "".join(sorted(label for label in left if label.isalpha() and left.count(label) == 1))
    output = output.replace("...", digits)
    ranks = [node.rank(index) for index in range(len(terms))]
    if list(map(len, terms)) != ranks or len(set(output)) < len(output) or not set(output) <= set("".join(terms)):
        raise ModelError(f"has the equation {equation!r}, which does not suit inputs of rank {ranks}")
    return terms, output


def _diagonal(node: Node, value: Value, labels: str) -> tuple[Value, str]:
    graph, unique = node.graph, "".join(dict.fromkeys(labels))
    if unique == labels:
        return value, labels
    sizes = dict(zip(labels, graph.shape(value), strict=True))
    tensor = graph.expect(value, [sizes[label] for label in labels], "an operand")
    shape = graph.settle([sizes[label] for label in unique])
    return graph.generate("diagonal", shape, lambda at, x: x(*(at[unique.index(c)] for c in labels)), tensor), unique


def _sum_out(node: Node, value: Value, labels: str, needed: set[str]) -> tuple[Value, str]:
    axes = [axis for axis, label in enumerate(labels) if label not in needed]
    if axes:
        value = node.convert("ReduceSum", value, np.array(axes), keepdims=0)
    return value, "".join(label for label in labels if label in needed)


def _contract(
    node: Node, left: tuple[Value, str], right: tuple[Value, str], needed: set[str], index: int
) -> tuple[Value, str]:
    graph = node.graph
    shared = [label for label in left[1] if label in right[1]]
    batch, inner = ([label for label in shared if (label in needed) == kept] for kept in (True, False))
    rows, columns = ([label for label in labels if label not in shared] for _, labels in (left, right))
    first, second = (dict(zip(labels, graph.shape(value), strict=True)) for value, labels in (left, right))
    for (value, labels), free in ((left, rows), (right, columns)):
        if weights.is_gathered(graph, value):  # its matrices must stay whole, so the other operand is broadcast
            batch += [label for label in free if label in labels[:-2]]
            free[:] = [label for label in free if label not in batch]
    depth = graph.broadcast_shapes([[sizes[label] for label in inner] for sizes in (first, second)])

    def arrange(operand: tuple[Value, str], sizes: dict, groups: tuple[list[str], list[str]]) -> Value:
        sizes = sizes | dict(zip(inner, depth, strict=True))
        order = [label for label in batch + groups[0] + groups[1] if label in sizes]
        value = graph.transpose(operand[0], [operand[1].index(label) for label in order])
        value = graph.broadcast_to(value, [sizes[label] for label in order])
        return graph.reshape(value, [sizes.get(c, 1) for c in batch] + [math.prod(sizes[c] for c in g) for g in groups])

    operands = arrange(left, first, (rows, inner)), arrange(right, second, (inner, columns))
    result = multiply(node, *operands, inputs=(index - 1, index))
    shape = graph.shape(result)[:-2] + [first[label] for label in rows] + [second[label] for label in columns]
    return graph.reshape(result, shape), "".join(batch + rows + columns)
