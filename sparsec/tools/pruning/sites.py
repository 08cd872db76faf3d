"""Where each weight is used: its node, its bias and the residual that is added to its result."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from sparsec.frontend.onnx.reading.order import names_read
from sparsec.frontend.onnx.source import Source
from sparsec.tools.pruning.tracing import stored
from sparsec.tools.pruning.weights import Weight

_CONVOLUTIONS = ("Conv", "FusedConv")


@dataclass(frozen=True)
class Window:
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[int, ...]  # all the beginnings, then all the ends
    auto_pad: str


@dataclass(frozen=True)
class Site:
    weight: Weight
    output: str  # of its node, which names the site
    window: Window | None  # of a convolution
    output_axis: int | None  # of the features; None unless the node gives the plain product, with its bias if any
    bias: str | None  # a constant that only this layer reads
    residual: str | None  # a value, known before the layer runs, that is added to all that reads its result
    shares_image: bool = False  # others read its input too, and kernels pass an image on in one form

    @property
    def reads(self) -> tuple[object, ...]:
        """Equal for layers that multiply the same rows."""
        return self.weight.activation, self.weight.feature_axis, self.weight.groups, self.window

    def shape(self, source: Source) -> tuple[int, int]:
        """Of `Weight.matrix`."""
        view = self.weight.view
        sizes = source.constants[view.tensor].shape
        return sizes[view.axes[0]], math.prod(sizes) // sizes[view.axes[0]]

    @property
    def taps(self) -> int:
        return math.prod(self.window.sizes) if self.window else 1

    def tensor_from(self, source: Source, matrix: np.ndarray, dtype: Any = None) -> np.ndarray:
        """The inverse of `Weight.matrix`. The counts of outputs and channels may differ from the stored ones."""
        view = self.weight.view
        ordered = matrix.reshape(len(matrix), *(self.window.sizes if self.window else ()), -1)
        return np.ascontiguousarray(
            ordered.transpose(np.argsort(view.axes)), dtype or source.constants[view.tensor].dtype
        )


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}


def readers_of(nodes: Iterable[onnx.NodeProto]) -> dict[str, list[onnx.NodeProto]]:
    readers = defaultdict(list)
    for node in nodes:
        for name in dict.fromkeys(names_read(node)):
            readers[name].append(node)
    return readers


def find_sites(source: Source, weights: Sequence[Weight]) -> list[Site]:
    """In the order that they run. A weight that is shared or masked has no one use to be fitted to, and is left out."""
    readers, outputs = readers_of(source.nodes), {port.name for port in source.outputs}
    fixed = set(source.constants)
    for node in source.nodes:
        if fixed.issuperset(names_read(node)):
            fixed.update(node.output)
    places = {name: place for place, node in enumerate(source.nodes) for name in node.output}

    def uses(name: str) -> list[onnx.NodeProto]:
        return [use for node in readers[name] for use in (uses(node.output[0]) if node.output[0] in fixed else [node])]

    def addend(name: str) -> tuple[str, str] | None:
        """What the value's only reader adds to it, and the sum."""
        if name in outputs or len(readers[name]) != 1 or (node := readers[name][0]).op_type != "Add":
            return None
        return node.input[node.input[0] == name], node.output[0]

    def is_bias(name: str, count: int, axis: int) -> bool:
        shape = source.constants[name].shape if name in source.constants else ()
        return len(readers[name]) == 1 and len(shape) >= -axis and shape[axis] == count == np.prod(shape)

    sites = []
    for weight in weights:
        nodes = uses(weight.view.tensor)
        if len(nodes) != 1 or weight.view.mask or not weight.activation:
            continue
        node, shape = nodes[0], [source.constants[weight.view.tensor].shape[axis] for axis in weight.view.axes]
        if node.op_type not in _CONVOLUTIONS and len(shape) != 2:
            continue
        window = _window(attributes_of(node), tuple(shape[1:-1])) if node.op_type in _CONVOLUTIONS else None
        axis, bias, residual, result = _output_axis(node, weight, window), None, None, node.output[0]
        if axis and len(node.input) > 2 and node.input[2]:
            bias = node.input[2] if is_bias(node.input[2], shape[0], -1 if window else axis) else None
        elif axis and (found := addend(result)) and found[0] in fixed:
            bias, result = found[0] if is_bias(found[0], shape[0], axis) else None, found[1]
        if axis and (found := addend(result)) and found[0] not in fixed:
            residual = found[0] if places.get(found[0], -1) < places[node.output[0]] else None
        sites.append(
            Site(
                weight,
                node.output[0],
                window,
                axis,
                bias,
                residual,
                bool(window) and len(readers[weight.activation]) > 1,
            )
        )
    return sorted(sites, key=lambda site: places[site.output])


def families(sites: Iterable[Site]) -> list[list[Site]]:
    """The layers that multiply the same rows, such as a query, a key and a value."""
    found: dict[object, list[Site]] = {}
    for site in sites:
        found.setdefault(site.reads, []).append(site)
    return list(found.values())


def shifted_bias(source: Source, site: Site, shift: np.ndarray) -> Mapping[str, np.ndarray]:
    if site.bias is None:
        return {}
    bias = stored(source, site.bias)
    return {site.bias: (bias + shift.reshape(bias.shape)).astype(bias.dtype)}


def _window(attributes: Mapping[str, Any], sizes: tuple[int, ...]) -> Window:
    strides, dilations = (tuple(attributes.get(name, [1] * len(sizes))) for name in ("strides", "dilations"))
    pads = tuple(attributes.get("pads", [0] * 2 * len(sizes)))
    return Window(sizes, strides, dilations, pads, attributes.get("auto_pad", b"NOTSET").decode())


def _output_axis(node: onnx.NodeProto, weight: Weight, window: Window | None) -> int | None:
    attributes = attributes_of(node)
    scaled = attributes.get("alpha", 1) != 1 or attributes.get("beta", 1) != 1 or attributes.get("transA")
    if node.domain or node.op_type == "Attention" or scaled or node.input[0] != weight.activation:
        return None
    return -1 - len(window.sizes) if window else -1
