"""The model as it is being compressed: still in floating point, with the grids that it will be rounded to."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np
import onnx

from sparsec.errors import OptionError
from sparsec.frontend.onnx.read import read_model
from sparsec.frontend.onnx.reading.order import names_read
from sparsec.frontend.onnx.sessions import PORTABLE_IR_VERSION
from sparsec.frontend.onnx.source import Source
from sparsec.tools.pruning.grids import Grid
from sparsec.tools.pruning.sites import Site, attributes_of, find_sites
from sparsec.tools.pruning.tracing import stored
from sparsec.tools.pruning.walk import Piece
from sparsec.tools.pruning.weights import find_weights
from sparsec.tools.pruning.writing import whole_model, without_constants
from sparsec.verify.reference import Feeds

_QUANTISING_OPSET = 13  # the first with a scale for each output
_PORTABLE_OPSET = 22  # the last of that IR version
_FEWEST_WEIGHTS = 256
_ONLY_SENSITIVE = (None, "first layer", "last layer", "embedding")  # which is measured here


@dataclass(frozen=True, eq=False)
class Network:
    source: Source
    sites: tuple[Site, ...]
    grids: Mapping[Site, Grid] = field(default_factory=dict)

    def with_tensors(self, tensors: Mapping[str, np.ndarray]) -> "Network":
        return replace(self, source=replace(self.source, constants={**self.source.constants, **tensors}))

    def node_of(self, site: Site) -> onnx.NodeProto:
        return next(node for node in self.source.nodes if site.output in node.output)

    def can_round(self, site: Site) -> bool:
        node, tensor = self.node_of(site), site.weight.view.tensor
        plain = not node.domain and node.input[:2] == [site.weight.activation, tensor]
        return (
            plain and self.source.opsets[""] >= _QUANTISING_OPSET and self.source.constants[tensor].dtype == "float32"
        )


def prepare(source: Source, feeds: Feeds | None = None) -> Network:
    if 0 < source.opsets.get("", 0) < _QUANTISING_OPSET:
        with suppress(RuntimeError, ValueError, onnx.version_converter.ConvertError):  # then it is only pruned
            plain = _with_plain_softmaxes(source, feeds) if feeds else source
            upgraded = onnx.version_converter.convert_version(whole_model(plain), _QUANTISING_OPSET)
            source = replace(read_model(upgraded), label=source.label)
    source = _untied(_folded(replace(source, original=_bare_header(source))))
    weights = [weight for weight in find_weights(source) if weight.protection in _ONLY_SENSITIVE]
    sites = [site for site in find_sites(source, weights) if np.prod(site.shape(source)) >= _FEWEST_WEIGHTS]
    if not sites:
        raise OptionError(
            f"{source.label} has no floating-point linear layer or convolution to compress; "
            "if it is quantised, give the model that it was made from"
        )
    return Network(source, tuple(sites))


def with_inputs(node: onnx.NodeProto, inputs: Mapping[int, str]) -> onnx.NodeProto:
    copy = onnx.NodeProto()
    copy.CopyFrom(node)
    for at, name in inputs.items():
        copy.input[at] = name
    return copy


def without_unused(source: Source) -> Source:
    needed, nodes = {port.name for port in source.outputs}, []
    for node in reversed(source.nodes):
        if not needed.isdisjoint(node.output):
            nodes.append(node)
            needed.update(names_read(node))
    constants = {name: value for name, value in source.constants.items() if name in needed}
    return replace(source, nodes=tuple(nodes[::-1]), constants=constants)


def _with_plain_softmaxes(source: Source, feeds: Feeds) -> Source:
    """Those along the last axis say so. onnx's converter would flatten around them, which hides attention."""
    old = {node.output[0]: node for node in source.nodes if node.op_type in ("Softmax", "LogSoftmax")}
    values = Piece(source, feeds, old).run(feeds) if old else {}
    new = {
        name: onnx.helper.make_node(node.op_type, node.input, node.output, node.name, axis=-1)
        for name, node in old.items()
        if attributes_of(node).get("axis", 1) == values[name].ndim - 1
    }
    return replace(source, nodes=tuple(new.get(node.output[0], node) for node in source.nodes))


def _bare_header(source: Source) -> onnx.ModelProto:
    """Without the shapes of inner values, which change."""
    header = without_constants(replace(source, nodes=()))
    if source.opsets.get("", 0) <= _PORTABLE_OPSET:
        header.ir_version = PORTABLE_IR_VERSION
    return header


def _folded(source: Source) -> Source:
    """Exporters share equal tensors through Identity nodes, and tie weights through a Transpose."""
    constants, nodes = {name: stored(source, name) for name in source.constants}, []
    outputs = {port.name for port in source.outputs}
    for node in source.nodes:
        if node.op_type in ("Identity", "Transpose") and node.input[0] in constants and node.output[0] not in outputs:
            value = constants[node.input[0]]
            moves = node.op_type == "Transpose"
            constants[node.output[0]] = value.transpose(attributes_of(node).get("perm")) if moves else value
        else:
            nodes.append(node)
    return without_unused(replace(source, nodes=tuple(nodes), constants=constants))


def _untied(source: Source) -> Source:
    """Each layer gets a weight and a bias of its own, so that it can be fitted on its own."""
    constants, nodes = dict(source.constants), []
    readers = Counter(name for node in source.nodes for name in names_read(node))
    for place, node in enumerate(source.nodes):
        own = {}
        for at, name in enumerate(node.input):
            if (
                readers[name] > 1
                and name in constants
                and (value := constants[name]).dtype.kind == "f"
                and value.size > 1
            ):
                is_vector = node.op_type in ("Add", "Mul", "BatchNormalization") and value.size in value.shape
                if is_vector or node.op_type in ("MatMul", "Gemm", "Conv"):
                    own[at] = f"{name}/{place}"
                    constants[own[at]] = value
                    readers[name] -= 1
        nodes.append(with_inputs(node, own) if own else node)
    return replace(source, nodes=tuple(nodes), constants=constants)
