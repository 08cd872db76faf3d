"""Nodes that read only constants are computed when compiling, and no node may make a tensor of absurd size."""

import math
from collections.abc import Sequence

import numpy as np
import onnx
from tvm import relax

from sparsec.errors import UnsupportedError
from sparsec.frontend.onnx import randomness
from sparsec.frontend.onnx.node import Node
from sparsec.frontend.onnx.reading.limits import MAX_GROWN_BYTES
from sparsec.frontend.onnx.reading.order import subgraphs
from sparsec.frontend.onnx.sessions import open_session
from sparsec.frontend.onnx.sizes import spell_shape
from sparsec.frontend.onnx.values import LARGEST_FOLDED, Deferred, Value, dense, dtype_of, is_constant, shape_of

_PRODUCTS = ("MatMul", "Gemm", "Einsum", "Conv", "Attention")  # whose large results are ordinary, or are fused away
# Without VNNI, onnxruntime loses the sums of these that pass 16 bits.
_SATURATING = ("Integer", "QLinear", "QGemm", "QAttention", "DynamicQuantizeMatMul")


def with_constants_folded(node: Node, results: Sequence[Value]) -> Sequence[Value]:
    """Many converters fold by themselves. For the others, onnxruntime computes the node, once."""
    wanted = {name: result for name, result in zip(node.proto.output, results, strict=False) if name}
    computed = [result for result in wanted.values() if isinstance(result, relax.Expr)]
    given = {name: value for name, value in zip(node.proto.input, node.inputs, strict=True) if name}
    if not computed or node.type in randomness.OPERATORS or any(subgraphs(node.proto)):
        return results
    if any(kind in node.type for kind in _SATURATING):
        return results
    if not all(isinstance(value, np.ndarray | Deferred) for value in given.values()):
        return results
    if not all(isinstance(node.graph.resolve(value), np.ndarray) for value in given.values()):
        return results
    given = {name: node.graph.resolve(value) for name, value in given.items()}
    if max(map(_elements, computed)) > max(LARGEST_FOLDED, *map(_elements, given.values()), 0):
        return results
    folded = _evaluate(node, {name: dense(value) for name, value in given.items()}, list(wanted))
    return [
        folded.get(name, result) if isinstance(result, relax.Expr) else result
        for name, result in zip(node.proto.output, results, strict=False)
    ]


def check_growth(node: Node, result: Value) -> None:
    """A dynamic size counts as 1 here. If it turns out too large, the call fails for lack of memory."""
    if (size := _bytes(result)) <= MAX_GROWN_BYTES or any(kind in node.type for kind in _PRODUCTS):
        return
    if size > 8 * sum(map(_bytes, node.inputs)):  # more than a cast could explain
        raise UnsupportedError(
            f"would make a tensor of shape {spell_shape(shape_of(result))}, which is {size / 2**30:,.0f} GiB. "
            f"The limit for one that is made from much smaller ones is {MAX_GROWN_BYTES >> 30} GiB"
        )


def _elements(value: Value) -> int:
    return math.prod(size for size in shape_of(value) if isinstance(size, int))


def _bytes(value: Value) -> int:
    is_tensor = is_constant(value) or isinstance(value, relax.Expr)
    return _elements(value) * np.dtype(dtype_of(value)).itemsize if is_tensor else 0


def _evaluate(node: Node, feeds: dict[str, np.ndarray], outputs: list[str]) -> dict[str, np.ndarray]:
    """Empty if onnxruntime cannot compute the node, which is then left to the module."""
    helper = onnx.helper
    ports = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in feeds.items()
    ]
    graph = helper.make_graph([node.proto], "node", ports, [onnx.ValueInfoProto(name=name) for name in outputs])
    opsets = [helper.make_opsetid(domain, version) for domain, version in node.scope.opsets.items()]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    try:
        session = open_session(model, threads=1)
        arrays = session.run(outputs, {name: np.asarray(array, order="C") for name, array in feeds.items()})
    except Exception:  # onnxruntime's errors have no common base
        return {}
    return dict(zip(outputs, arrays, strict=True))
