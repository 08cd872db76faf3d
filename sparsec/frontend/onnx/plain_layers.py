"""Products with a constant weight that get no kernel of their own. The layer table lists them too, and says why."""

import math
from collections.abc import Collection, Iterator

from sparsec.frontend.onnx.scope import live_nodes
from sparsec.frontend.onnx.source import Source
from sparsec.frontend.onnx.values import dtype_of
from sparsec.runtime.manifest import Layer
from sparsec.sparsity.matrix import Matrix

_PRODUCTS = ("MatMul", "Gemm", "Conv")


def plain_layers(source: Source, planned: Collection[int]) -> Iterator[tuple[int, Layer]]:
    """With their positions among the file's nodes. `planned` are the positions of the real layers."""
    live = live_nodes(source.nodes, [port.name for port in source.outputs])
    for position, node in enumerate(source.nodes):
        names = [name for name in node.input[:2] if name in source.constants]
        if node.op_type not in _PRODUCTS or position in planned or len(names) != 1:
            continue
        weight, stored = source.constants[names[0]], 0
        if position not in live:
            reason = "it was removed, as no output depends on it"
        elif dtype_of(weight) != "float32":
            reason, stored = f"the sparse kernels do not take {weight.dtype}", weight.dtype.itemsize
        elif node.op_type != "Conv" and math.prod(weight.shape[:-2]) > 1:
            reason, stored = "the sparse kernels take one matrix, and its weight is a stack of them", 4
        else:
            reason = "it was computed when compiling, or is empty"
        size, shape = math.prod(weight.shape), tuple(map(int, weight.shape))
        sparsity = Matrix(weight.reshape(1, size)).sparsity
        yield position, Layer(node.name or names[0], node.op_type, shape, sparsity, "dense", (), stored * size, reason)
