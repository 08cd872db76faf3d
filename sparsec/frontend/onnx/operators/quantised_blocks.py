"""onnxruntime's operators on weights of 2, 4 or 8 bits, which have a scale for each block."""

import numpy as np

from sparsec.errors import ModelError, UnsupportedError
from sparsec.frontend.onnx.node import Node
from sparsec.frontend.onnx.operators.quantisation import gathered
from sparsec.frontend.onnx.quantised.constants import QuantisedConstant
from sparsec.frontend.onnx.quantised.conversion import dequantise
from sparsec.frontend.onnx.quantised.products import multiply
from sparsec.frontend.onnx.registry import MICROSOFT, operator
from sparsec.frontend.onnx.values import Value


@operator("MatMulNBits", domain=MICROSOFT)
def matmul_n_bits(node: Node) -> Value:
    """`accuracy_level` 4 lets the input be rounded to 8 bits. onnxruntime's CPU kernels take the others as fp32."""
    outputs, inputs, block = (node.attribute(name) for name in ("N", "K", "block_size"))
    bits = _bits(node)
    if min(outputs, inputs, block) < 1 or node.constant(1).size != outputs * -(-inputs // block) * block * bits // 8:
        raise ModelError(f"has a weight of {node.constant(1).size} bytes, which does not suit its N, K and block_size")
    if node.attribute("weight_prepacked", 0):
        raise UnsupportedError("has a weight that is prepacked for a GPU kernel. Save it with weight_prepacked=0")
    blocks = -(-inputs // block)
    stored = _unpacked(node.constant(1).reshape(outputs, -1), bits)[:, :inputs]
    scale, zero = node.constant(2).reshape(outputs, blocks), np.full((1, 1), 1 << bits - 1)
    if node.has(3):
        zero = node.constant(3).reshape(outputs, -1)
        zero = _unpacked(zero, bits)[:, :blocks] if zero.dtype == np.uint8 else zero
    groups = node.constant(4)[:inputs] if node.has(4) else np.arange(inputs) // block
    if np.array_equal(groups, np.arange(inputs) // block) and np.array_equal(zero, np.clip(np.rint(zero), 0, 255)):
        rounds = node.attribute("accuracy_level", 0) == 4
        weight: Value = QuantisedConstant(stored, zero, scale, 1, block, rounds).transposed([1, 0])
    else:  # blocks that are scattered, or zero-points between the levels: no narrow kernel has either
        middle = np.broadcast_to(zero, scale.shape)[:, groups].astype(np.float32)
        weight = ((stored - middle) * scale[:, groups]).T
    return node.plus(multiply(node, node.value(0), weight, (0, 1)), 5)


@operator("GatherBlockQuantized", domain=MICROSOFT)
def gather_block_quantized(node: Node) -> Value:
    stored, scale, zero = node.constant(0), node.constant(2), node.constant(3) if node.has(3) else None
    if stored.dtype == np.uint8:
        bits = _bits(node)
        stored = _unpacked(stored, bits)
        zero = np.array(1 << bits - 1) if zero is None else _unpacked(zero, bits)[..., : scale.shape[-1]]
    axis, block = node.attribute("quantize_axis", 1), node.attribute("block_size", 128)
    table = dequantise(node, stored, scale, zero, axis=axis, block=block)
    return gathered(node, table, node.attribute("gather_axis", 0))


def _bits(node: Node) -> int:
    if (bits := node.attribute("bits", 4)) not in (2, 4, 8):
        raise UnsupportedError(f"has {bits}-bit weights, a scheme that sparsec does not support. Use 2, 4 or 8 bits")
    return int(bits)


def _unpacked(packed: np.ndarray, bits: int) -> np.ndarray:
    """Along the last axis, the lowest bits first."""
    fields = [(packed >> shift) & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return np.stack(fields, axis=-1).reshape(*packed.shape[:-1], -1)
