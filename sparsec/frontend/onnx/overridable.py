"""Which initializers a caller may feed. The usual program takes them as constants, and the general ones as inputs."""

from collections.abc import Mapping

import numpy as np
import onnx

from sparsec.frontend.onnx.reading.order import all_nodes, describe, names_read
from sparsec.frontend.onnx.source import Source
from sparsec.frontend.onnx.values import DTYPES, held

_MOST_ZEROS = 0.1  # of a weight that counts as dense
_MOST_STORED_TWICE = 4 << 20  # bytes
# The kinds of node that hold a layer, each with how many of its first inputs may be the weight.
_LAYERS = {"MatMul": 2, "Gemm": 2, "Conv": 2, "Attention": 2, "LSTM": 3, "GRU": 3, "RNN": 3, "Einsum": 99, "MoE": 99}
_QUANTISED = ("Integer", "QLinear", "QGemm", "QAttention", "Quantize", "NBits")


def constant_origins(source: Source) -> dict[str, frozenset[str]]:
    """For each value that follows from constants alone, those constants."""
    origins = {name: frozenset([name]) for name in source.constants}
    for node in all_nodes(source.nodes):
        if node.input and all(name in origins for name in names_read(node)):
            origins.update(dict.fromkeys(node.output, origins_of(node, origins)))
    return origins


def origins_of(node: onnx.NodeProto, origins: Mapping[str, frozenset[str]]) -> frozenset[str]:
    return frozenset().union(*(origins.get(name, ()) for name in node.input))


def refusals(source: Source) -> dict[str, str]:
    """Why each of those that cannot be fed cannot."""
    origins, reasons = constant_origins(source), dict[str, str]()
    wanted = {port.name for port in source.overridable}
    dense: dict[str, str] = {}
    for node in all_nodes(source.nodes):
        if any(kind in node.op_type for kind in _QUANTISED):
            for name in origins_of(node, origins):
                reasons.setdefault(name, f"{describe(node)} is quantised with it, and needs it when compiling")
        count = next((count for kind, count in _LAYERS.items() if kind in node.op_type), 0)
        for parts in (origins[name] for name in node.input[:count] if name in origins):
            if wanted.isdisjoint(parts):
                continue
            if all(_is_dense(source.constants[name]) for name in parts):
                dense |= dict.fromkeys(parts, describe(node))
            else:
                reason = f"the weight of {describe(node)} comes from it, and that layer would lose its sparse format"
                reasons |= dict.fromkeys(parts, reason)
    if sum(source.constants[name].nbytes for name in dense) > _MOST_STORED_TWICE:
        for name, user in dense.items():
            reasons.setdefault(name, f"the weight of {user} comes from it, and is stored only in that layer's format")
    for name in wanted:
        if not isinstance(default := source.constants[name], np.ndarray) or held(default.dtype.name) not in DTYPES:
            reasons.setdefault(name, "it is stored sparse, or in a type that no input can have")
    return {port.name: reasons[port.name] for port in source.overridable if port.name in reasons}


def _is_dense(constant: object) -> bool:
    """Indices and shapes on the way to a weight do not count."""
    if not isinstance(constant, np.ndarray):
        return False
    return constant.dtype == np.int64 or int(np.count_nonzero(constant)) >= (1 - _MOST_ZEROS) * constant.size
