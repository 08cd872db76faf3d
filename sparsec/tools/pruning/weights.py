"""Find the stored tensor behind each layer of an ONNX file, and choose the layers to prune."""

import difflib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx

from sparsec.errors import OptionError
from sparsec.frontend.onnx.source import Source
from sparsec.options import matches

_PRODUCTS = ("MatMul", "FusedMatMul", "Gemm", "FusedGemm", "Attention")
_CONVOLUTIONS = ("Conv", "FusedConv")
_FLOATS = ("float16", "bfloat16", "float32", "float64")


@dataclass(frozen=True)
class View:
    """A stored tensor with its axes reordered, and perhaps multiplied by an earlier pruning mask."""

    tensor: str
    axes: tuple[int, ...]
    mask: str | None = None

    def transposed(self, order: Sequence[int]) -> "View":
        return replace(self, axes=tuple(self.axes[axis] for axis in order))


@dataclass(frozen=True)
class Weight:
    name: str  # the layer's
    view: View  # outputs first; a convolution's input channels last, so that blocks and groups run along them
    activation: str  # the value that it multiplies
    feature_axis: int  # of that value
    groups: int = 1
    protection: str | None = None  # why it is left alone unless it is asked for

    def matrix(self, source: Source) -> np.ndarray:
        values = stored(source, self.view.tensor).astype(np.float32, copy=False)
        if self.view.mask:
            values = values * stored(source, self.view.mask).astype(np.float32)
        ordered = values.transpose(self.view.axes)
        return ordered.reshape(len(ordered), -1)

    def zeroed(self, source: Source, goes: np.ndarray) -> np.ndarray:
        """A copy of the stored tensor, with zeros where `goes`, shaped as `matrix`, is true."""
        values = stored(source, self.view.tensor).copy()
        ordered = values.transpose(self.view.axes)
        np.copyto(ordered, np.zeros((), values.dtype), where=goes.reshape(ordered.shape))
        return values


def stored(source: Source, name: str) -> np.ndarray:
    value = source.constants[name]
    return value if isinstance(value, np.ndarray) else value.toarray()


def find_weights(source: Source) -> list[Weight]:
    """Every floating-point weight of a product or a convolution, once each, in the order that they run."""
    views = {
        name: View(name, tuple(range(value.ndim)))
        for name, value in source.constants.items()
        if value.ndim >= 2 and value.dtype.name in _FLOATS and min(value.shape) > 0
    }
    weights: dict[int, Weight] = {}
    for position, node in enumerate(source.nodes):
        if view := _view_made_by(node, views, source):
            views[node.output[0]] = view
        elif weight := _weight_of(node, views, source):
            weights[position] = weight
    reasons = dict.fromkeys((weights[position].view.tensor for position in _last_layers(source, weights)), "last layer")
    if weights:
        reasons[weights[min(weights)].view.tensor] = "first layer"
    for node in source.nodes:
        if node.op_type == "Gather" and node.input[0] in views:
            reasons[views[node.input[0]].tensor] = "embedding"
    unique: dict[str, Weight] = {}
    for weight in weights.values():
        tensor = weight.view.tensor
        unique.setdefault(tensor, replace(weight, protection=reasons.get(tensor, weight.protection)))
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


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}


def _view_made_by(node: onnx.NodeProto, views: Mapping[str, View], source: Source) -> View | None:
    view = views.get(node.input[0]) if node.input else None
    if view and node.op_type in ("Identity", "Cast"):
        return view
    if view and node.op_type == "Transpose":
        order = _attributes(node).get("perm", range(len(view.axes))[::-1])
        return view.transposed(order) if sorted(order) == sorted(view.axes) else None
    if node.op_type == "Mul" and len(node.input) == 2:
        for name, mask in (node.input, node.input[::-1]):
            if name in views and mask in source.constants:
                view = views[name]
                unmoved = view.axes == tuple(sorted(view.axes)) and not view.mask
                same = source.constants[mask].shape == source.constants[view.tensor].shape
                if unmoved and same and np.isin(stored(source, mask), (0, 1)).all():
                    return replace(view, mask=mask)
    return None


def _weight_of(node: onnx.NodeProto, views: Mapping[str, View], source: Source) -> Weight | None:
    if node.op_type not in (*_PRODUCTS, *_CONVOLUTIONS) or len(node.input) < 2:
        return None
    left, right = views.get(node.input[0]), views.get(node.input[1])
    view = right or left
    if view is None or (left and right):
        return None
    name, attributes = node.name or view.tensor, _attributes(node)
    if node.op_type in _CONVOLUTIONS:
        if left:
            return None
        groups = attributes.get("group", 1)
        depthwise = groups > 1 and source.constants[view.tensor].shape[view.axes[1]] == 1
        view = view.transposed((0, *range(2, len(view.axes)), 1))
        return Weight(name, view, node.input[0], 1, groups, "depthwise" if depthwise else None)
    if len(view.axes) != 2:
        return None
    flip_left, flip_right = attributes.get("transA", 0), attributes.get("transB", 0)
    if right:
        return Weight(name, view if flip_right else view.transposed((1, 0)), node.input[0], -2 if flip_left else -1)
    return Weight(name, view.transposed((1, 0)) if flip_left else view, node.input[1], -1 if flip_right else -2)


def _last_layers(source: Source, weights: Mapping[int, Weight]) -> list[int]:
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
