"""onnxruntime's mixture of experts, as layers and gates. A later pass gives each expert only its own tokens."""

import math

import numpy as np

from sparsec.errors import ModelError, UnsupportedError
from sparsec.frontend.onnx.node import Node
from sparsec.frontend.onnx.operators.products import multiply
from sparsec.frontend.onnx.registry import MICROSOFT, operator
from sparsec.frontend.onnx.sizes import product
from sparsec.frontend.onnx.values import Value

_ACTIVATIONS = {"relu": "nn.relu", "gelu": "nn.gelu_tanh", "silu": "nn.silu", "identity": None, "swiglu": None}
_UP, _DOWN, _THIRD = 2, 4, 6  # the inputs that hold weights; each one's bias is the next


@operator("MoE", domain=MICROSOFT)
def mixture(node: Node) -> Value:
    graph, shape, activation = node.graph, node.shape(0), node.choice("activation_type", list(_ACTIVATIONS))
    if node.has(_THIRD) or node.attribute("use_sparse_mixer", 0) or node.attribute("swiglu_limit_after_activation", 0):
        raise UnsupportedError("has a third weight, a sparse mixer or a late limit, which only onnxruntime's CUDA runs")
    up, down = node.constant(_UP), node.constant(_DOWN)
    if up.ndim != 3 or down.shape != (len(up), up.shape[2], up.shape[1] // (1 + (activation == "swiglu"))):
        raise ModelError(f"has expert weights of shapes {list(up.shape)} and {list(down.shape)}, which do not match")
    x = graph.reshape(node.value(0), [product(shape[:-1]), shape[-1]])
    gates, total = _gates(node, len(up), graph.shape(x)[0]), None
    for expert in range(len(up)):
        if activation == "swiglu":
            hidden = _swiglu(node, x, expert, down.shape[2])
        else:
            hidden = _layer(node, x, _UP, expert, "up")
            hidden = graph.apply(name, hidden) if (name := _ACTIVATIONS[activation]) else hidden
        gate = node.convert("Gather", gates, np.array([expert]), axis=1)
        share = graph.apply("multiply", _layer(node, hidden, _DOWN, expert, "down"), gate)
        total = share if total is None else graph.apply("add", total, share)
    return graph.reshape(total, shape)


def _gates(node: Node, experts: int, tokens: Value) -> Value:
    """As [token][expert]: the softmax of the router's scores for the best k, and zero for the others."""
    graph, k = node.graph, node.attribute("k", 1)
    if not 1 <= k <= experts:
        raise ModelError(f"routes each token to {k} of {experts} experts")
    shares = node.convert("Softmax", graph.expect(node.value(1), [tokens, experts], "router scores"), axis=1)
    # An expert's rank is how many beat it. Of two equal scores the later wins, as in onnxruntime.
    own, others = (graph.reshape(shares, [tokens, *sizes]) for sizes in ([experts, 1], [1, experts]))
    ties = node.convert("And", node.convert("Equal", others, own), np.triu(np.ones((experts, experts), bool), 1))
    beaten = graph.cast(node.convert("Or", node.convert("Greater", others, own), ties), "float32")
    ranks = node.convert("ReduceSum", beaten, np.array([2]), keepdims=0)
    best = node.convert("Where", node.convert("Less", ranks, np.array(k, np.float32)), shares, np.zeros((), np.float32))
    if node.attribute("normalize_routing_weights", 0):
        return graph.apply("divide", best, node.convert("ReduceSum", best, np.array([1])))
    return best


def _swiglu(node: Node, x: Value, expert: int, width: int) -> Value:
    graph, fusion = node.graph, node.attribute("swiglu_fusion", 0)
    if fusion not in (1, 2):
        raise UnsupportedError("has a SwiGLU whose two halves are not in one weight")
    halves = (slice(0, None, 2), slice(1, None, 2)) if fusion == 1 else (slice(width), slice(width, None))
    gate, up = (_layer(node, x, _UP, expert, name, rows) for name, rows in zip(("gate", "up"), halves, strict=True))
    if math.isfinite(limit := node.attribute("swiglu_limit", math.inf)):
        gate = node.convert("Clip", gate, None, np.array(limit, np.float32))
        up = node.convert("Clip", up, np.array(-limit, np.float32), np.array(limit, np.float32))
    opened = node.convert("Sigmoid", graph.apply("multiply", gate, node.attribute("activation_alpha", 1.0)))
    up = graph.apply("add", up, node.attribute("activation_beta", 0.0))
    return graph.apply("multiply", graph.apply("multiply", gate, opened), up)


def _layer(node: Node, x: Value, index: int, expert: int, name: str, rows: slice = slice(None)) -> Value:
    own = node.renamed(f"expert{expert}/{name}")
    result = multiply(own, x, node.constant(index)[expert, rows].T, inputs=(0, index))
    if not node.has(index + 1):
        return result
    if node.constant(index + 1).shape != node.constant(index).shape[:2]:
        raise ModelError(f"has a bias of shape {list(node.constant(index + 1).shape)}, which does not match its weight")
    return node.graph.apply("add", result, node.constant(index + 1)[expert, rows])
