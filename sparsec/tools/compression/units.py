"""Neurons, channels and attention heads: the outputs of some layers that only one later layer reads."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx

from sparsec.errors import InputError
from sparsec.tools.compression.network import Network, with_inputs, without_unused
from sparsec.tools.pruning.sites import Site, readers_of
from sparsec.tools.pruning.tracing import stored
from sparsec.tools.pruning.walk import Piece
from sparsec.verify.reference import Feeds

_KEEPING_FEATURES_APART = {
    *("Add", "Sub", "Mul", "Div", "Pow", "Neg", "Abs", "Exp", "Erf", "Tanh", "Sigmoid", "Softplus", "Clip", "Cast"),
    *("Relu", "LeakyRelu", "PRelu", "Elu", "Selu", "Gelu", "FastGelu", "QuickGelu", "BiasGelu", "Mish", "Swish"),
    *("HardSigmoid", "HardSwish", "Identity", "Dropout", "BatchNormalization", "MaxPool", "AveragePool"),
    *("Reshape", "Transpose", "MatMul", "Softmax", "Where", "IsNaN", "Slice", "Concat", "Max", "Min"),
}
_SHAPES_ONLY = ("Shape", "Size")


@dataclass(frozen=True, eq=False)
class Units:
    kind: str  # "neurons", "channels" or "heads"
    producers: tuple[Site, ...]
    consumer: Site
    size: int  # the features of one unit
    vectors: tuple[str, ...]  # constants with a value for each feature
    reshapes: Mapping[str, int]  # by a node's output, its last axes that hold the features: 2 for heads and their size

    def count(self, network: Network) -> int:
        return self.producers[0].shape(network.source)[0] // self.size

    def outputs(self, kept: np.ndarray) -> np.ndarray:
        """Which of a producer's outputs belong to the kept units."""
        return np.repeat(kept, self.size)

    def inputs(self, kept: np.ndarray) -> np.ndarray:
        return np.tile(self.outputs(kept), self.consumer.taps)


def find_units(network: Network, feeds: Feeds) -> list[Units]:
    """The graph suggests them. A kind counts only if taking one out, and moving others, is the same as zeroing it."""
    suggested = list(_suggested(network, feeds))
    kinds = dict.fromkeys(units.kind for units in suggested)
    groups = ([units for units in suggested if units.kind == kind] for kind in kinds)
    return [units for group in groups if _can_go(network, group, feeds) for units in group]


def without_units(network: Network, kept: Mapping[Units, np.ndarray]) -> Network:
    """Smaller layers, with the units of these numbers in this order. The consumers must not read those that go."""
    for units, own in kept.items():
        if not np.array_equal(own, np.arange(units.count(network))):
            network = _without(network, units, own)
    return replace(network, source=without_unused(network.source))


def _without(network: Network, units: Units, kept: np.ndarray) -> Network:
    source, consumer, width = network.source, units.consumer, units.count(network) * units.size
    features = (kept[:, None] * units.size + np.arange(units.size)).ravel()
    matrices = {site: site.weight.matrix(source)[features] for site in units.producers}
    columns = (np.arange(consumer.taps)[:, None] * width + features).ravel()
    matrices[consumer] = consumer.weight.matrix(source)[:, columns]
    tensors = {site.weight.view.tensor: site.tensor_from(source, matrix) for site, matrix in matrices.items()}
    for name in units.vectors:
        vector = stored(source, name)
        tensors[name] = vector.take(features, axis=vector.shape.index(width))
    for name, axes in units.reshapes.items():
        tensors[f"{name}/features"] = np.array([len(features)] if axes == 1 else [len(kept), units.size], np.int64)
        tensors[f"{name}/start"], tensors[f"{name}/end"] = np.array([0], np.int64), np.array([-axes], np.int64)
    nodes = tuple(
        new for node in source.nodes for new in (_reshaping(node) if node.output[0] in units.reshapes else [node])
    )
    grids = dict(network.grids)
    if (grid := grids.get(consumer)) and grid.smoothing is not None:
        grids[consumer] = replace(grid, smoothing=grid.smoothing[features])
    return replace(network, source=replace(source, nodes=nodes), grids=grids).with_tensors(tensors)


def _reshaping(node: onnx.NodeProto) -> list[onnx.NodeProto]:
    """The same, with the last sizes taken from a constant."""
    start, end, leading, features, shape = (
        f"{node.output[0]}/{part}" for part in ("start", "end", "leading", "features", "shape")
    )
    if node.input[1] == shape:
        return [node]
    return [
        onnx.helper.make_node("Slice", [node.input[1], start, end], [leading]),
        onnx.helper.make_node("Concat", [leading, features], [shape], axis=0),
        with_inputs(node, {1: shape}),
    ]


def _suggested(network: Network, feeds: Feeds) -> Iterator[Units]:
    source, sites = network.source, {site.output: site for site in network.sites}
    producers = {name: node for node in source.nodes for name in node.output}
    readers, carried = readers_of(source.nodes), set(sites)
    for node in source.nodes:
        if node.op_type not in _SHAPES_ONLY and not carried.isdisjoint(node.input):
            carried.update(node.output)

    def region_before(consumer: Site) -> set[str]:
        """The values between the consumer and the layers before it, if nothing else reads them."""
        region, waiting = set(), [consumer.weight.activation]
        while waiting:
            if (name := waiting.pop()) in carried and name not in region:
                region.add(name)
                if name not in sites and producers[name].op_type not in _KEEPING_FEATURES_APART:
                    return set()
                waiting += [] if name in sites else producers[name].input
        inside = region.difference(sites) | {consumer.output}
        others = (node for name in region for node in readers[name] if node.output[0] not in inside)
        leaks = any(node.op_type not in _SHAPES_ONLY for node in others)
        return set() if leaks or any(port.name in region for port in source.outputs) else region

    regions = {site: region for site in network.sites if (region := region_before(site))}
    reshaped = [name for region in regions.values() for name in region if producers[name].op_type == "Reshape"]
    watched = [*reshaped, *(producers[name].input[0] for name in reshaped)]
    shapes = {name: value.shape for name, value in Piece(source, feeds, watched).run(feeds).items()} if watched else {}
    for consumer, region in regions.items():
        makers = tuple(site for site in network.sites if site.output in region)
        width, nodes = makers[0].shape(source)[0], [producers[name] for name in sorted(region)]
        if any(site.weight.groups > 1 or not site.output_axis for site in (*makers, consumer)):
            continue
        if {site.shape(source)[0] for site in makers} != {width} or consumer.shape(source)[1] != width * consumer.taps:
            continue
        read = [name for node in nodes for name in node.input[2 * (node.output[0] in sites) :]]
        vectors = [name for name in read if name in source.constants and source.constants[name].size == width]
        own = {name: (shapes[producers[name].input[0]], shapes[name]) for name in reshaped if name in region}
        splits = {name: new[-1] for name, (old, new) in own.items() if old[-1] == width != new[-1]}
        axes = {name: 1 for name, (_, new) in own.items() if new[-1] == width} | dict.fromkeys(splits, 2)
        attends = any(node.op_type == "Softmax" for node in nodes)
        if len(sizes := set(splits.values())) == attends:
            kind = "heads" if attends else "channels" if consumer.window else "neurons"
            units = Units(kind, makers, consumer, min(sizes, default=1), tuple(dict.fromkeys(vectors)), axes)
            if units.count(network) > 1 and not width % units.size:
                yield units


def _can_go(network: Network, group: Sequence[Units], feeds: Feeds) -> bool:
    kept, zeroed = {units: np.roll(np.arange(1, units.count(network)), units.size == 1) for units in group}, {}
    for units in kept:
        matrix = units.consumer.weight.matrix(network.source) * units.inputs(np.arange(units.count(network)) > 0)
        zeroed[units.consumer.weight.view.tensor] = units.consumer.tensor_from(network.source, matrix)
    network, names = network.with_tensors(zeroed), [port.name for port in network.source.outputs]
    try:
        old, new = (Piece(each.source, feeds, names).run(feeds) for each in (network, without_units(network, kept)))
    except (InputError, ValueError):
        return False
    pairs = ((old[name].astype(np.float64), new[name]) for name in names)
    return all(a.shape == b.shape and np.linalg.norm(a - b) <= 1e-3 * np.linalg.norm(a) for a, b in pairs)
