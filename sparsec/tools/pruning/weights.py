"""The weights of an ONNX file's layers, and which of them to prune."""

import difflib
import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx

from sparsec.errors import OptionError
from sparsec.frontend.onnx.source import Source
from sparsec.options import matches
from sparsec.tools.pruning.fixed import fixed_kind
from sparsec.tools.pruning.tracing import Traced, Tracer, View, stored

_MULTIPLY_THEIR_INPUT = ("MatMul", "FusedMatMul", "Gemm", "FusedGemm", "GemmFastGelu", "Attention", "Conv", "FusedConv")
_SHAPE_SCORES = ("Softmax", "Sigmoid", "Add", "Cast", "Reshape", "Flatten", "Identity")


@dataclass(frozen=True)
class Weight:
    name: str  # the layer's
    view: View  # outputs first; a convolution's input channels last, so that blocks and groups run along them
    activation: str  # the value that it multiplies, or "" if that is inside a node, such as an LSTM's state
    feature_axis: int  # of that value
    groups: int = 1
    protection: str | None = None  # why it is left alone unless it is asked for
    fixed: bool = False  # a formula gave it, and training did not

    def matrix(self, source: Source) -> np.ndarray:
        values = stored(source, self.view.tensor).astype(np.float32, copy=False)
        if self.view.mask:
            values = values * stored(source, self.view.mask).astype(np.float32)
        ordered = values.transpose(self.view.axes)
        return ordered.reshape(math.prod(ordered.shape[: self.view.output_axes]), -1)

    def zeroed(self, source: Source, goes: np.ndarray) -> np.ndarray:
        """A copy of the stored tensor, with zeros where `goes`, shaped as `matrix`, is true."""
        values = stored(source, self.view.tensor).copy()
        ordered = values.transpose(self.view.axes)
        np.copyto(ordered, np.zeros((), values.dtype), where=goes.reshape(ordered.shape))
        return values


def find_weights(source: Source) -> list[Weight]:
    """Every floating-point weight of a product or a convolution, once each, in the order that they run."""
    tracer = Tracer(source)
    traced = list(tracer.products())
    holders = Counter(each.position for each in traced)
    last = _last_layers(source, holders)
    alone = [each for each in traced if holders[each.position] == 1]
    routers = _routers(source, holders)
    reasons = {each.view.tensor: "router" for each in alone if each.position in routers}
    reasons |= {each.view.tensor: "last layer" for each in alone if each.position in last}
    if traced and traced[0] in alone:
        reasons[traced[0].view.tensor] = "first layer"
    stacks = {each.view.tensor for each in traced if each.view.output_axes > 1}
    for node in source.nodes:
        if node.op_type == "Gather" and (table := tracer.tensors.get(node.input[0])) and table not in stacks:
            reasons[table] = "embedding"
    unique: dict[str, Weight] = {}
    for each in traced:
        if (tensor := each.view.tensor) not in unique:
            weight = _weight_of(each, source.nodes[each.position])
            kind = fixed_kind(weight.matrix(source))
            unique[tensor] = replace(
                weight, protection=kind or reasons.get(tensor, weight.protection), fixed=bool(kind)
            )
    return list(unique.values())


def reasons_to_skip(weights: Sequence[Weight], include: Sequence[str], exclude: Sequence[str]) -> list[str | None]:
    """For each weight, why it is left alone, or None if it is to be pruned."""
    names = [name for weight in weights for name in (weight.name, weight.view.tensor)]
    for pattern in (*include, *exclude):
        if not any(matches(name, pattern) for name in names):
            inside = [f"*{pattern}*"] if any(pattern in name for name in names) else []
            near = inside or difflib.get_close_matches(pattern, names, 1)
            hint = f"did you mean {near[0]!r}?" if near else f"the first is {names[0]!r}"
            raise OptionError(f"{pattern!r} matches no layer; {hint}")

    def named(weight: Weight, patterns: Sequence[str]) -> bool:
        return any(matches(name, pattern) for name in (weight.name, weight.view.tensor) for pattern in patterns)

    def reason(weight: Weight) -> str | None:
        if named(weight, exclude):
            return "excluded"
        if include:
            return None if named(weight, include) else "not included"
        return weight.protection

    return [reason(weight) for weight in weights]


def _weight_of(traced: Traced, node: onnx.NodeProto) -> Weight:
    """The node's own input is what the weight multiplies, unless the node is more than one product."""
    product, view = traced.product, traced.view
    name = (
        product.weight.name
        if product.weight.name.startswith(node.name or "\0") or traced.operand is None
        else view.tensor
    )
    own = node.op_type in _MULTIPLY_THEIR_INPUT and traced.operand in node.input[:2] and view.output_axes == 1
    side = int(traced.operand == node.input[0])
    activation = node.input[side] if own else ""
    if convolve := product.convolve:
        depthwise = convolve.groups > 1 and product.shape[1] == 1
        return Weight(name, view, activation, 1, convolve.groups, "depthwise" if depthwise else None)
    flipped = any(entry.name == ("transA", "transB")[side] and entry.i for entry in node.attribute)
    return Weight(name, view, activation, -1 if flipped == bool(side) else -2)


def _routers(source: Source, weights: Collection[int]) -> list[int]:
    """The positions of the layers whose scores choose experts. They are small, and a wrong choice costs much."""
    scores: set[str] = set()
    routers = []
    for position, node in reversed(list(enumerate(source.nodes))):
        if node.op_type in ("TopK", "MoE"):
            scores.update(node.input[:1] if node.op_type == "TopK" else node.input[1:2])
        elif not scores.isdisjoint(node.output):
            routers += [position] * (position in weights)
            scores.update(node.input if node.op_type in _SHAPE_SCORES else ())
    return routers


def _last_layers(source: Source, weights: Collection[int]) -> list[int]:
    """The positions of the layers that no other layer follows."""
    feeds_a_layer: set[str] = set()
    last = []
    for position, node in reversed(list(enumerate(source.nodes))):
        followed = not feeds_a_layer.isdisjoint(node.output)
        if position in weights and not followed:
            last.append(position)
        if followed or position in weights:
            feeds_a_layer.update(filter(None, node.input))
    return last
