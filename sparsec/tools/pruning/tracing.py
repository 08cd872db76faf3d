"""Ask the compiler which products have a weight, and trace each back to the tensor that the file stores."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import onnx

from sparsec.errors import SparsecError
from sparsec.frontend.onnx.importer import import_model
from sparsec.frontend.onnx.source import Port, Source
from sparsec.options import Options
from sparsec.passes.manager import blaming
from sparsec.passes.products import Product, products_of

_FLOATS = ("float16", "bfloat16", "float32", "float64")


@dataclass(frozen=True)
class View:
    """A stored tensor with its axes reordered, and perhaps multiplied by an earlier pruning mask."""

    tensor: str
    axes: tuple[int, ...]
    mask: str | None = None
    output_axes: int = 1  # how many of the axes count outputs: more in a stack, such as an LSTM's directions


@dataclass(frozen=True)
class Traced:
    product: Product
    position: int  # of its node
    view: View
    operand: str | None  # the node's input that the view arrives by


def stored(source: Source, name: str) -> np.ndarray:
    value = source.constants[name]
    return value if isinstance(value, np.ndarray) else value.toarray()


class Tracer:
    """Imports the model with blank stand-ins for its weights. A product's weight is then a view of one of them."""

    def __init__(self, source: Source) -> None:
        blanks = {
            name: np.zeros(value.shape, np.float32)
            for name, value in source.constants.items()
            if value.ndim >= 2 and value.dtype.name in _FLOATS and min(value.shape) > 0
        }
        self.tensors = {name: name for name in blanks}  # for each value that is only a stored tensor, that tensor
        self._blanks, self._masks = blanks, dict[str, str]()
        self._passing: list[onnx.NodeProto] = []  # the nodes that hand such a value on
        nodes = tuple(self._without_copy(source, node) for node in source.nodes)
        self._source = replace(source, nodes=nodes, constants={**source.constants, **blanks})

    def products(self) -> Iterator[Traced]:
        """In the file's order. A model that sparsec cannot compile is asked about node by node."""
        try:
            found = [(product.weight.position, product) for product in _products_in(self._source)]
        except SparsecError:
            found = [(at, product) for at, node in enumerate(self._source.nodes) for product in self._alone(node)]
        for position, product in found:
            if view := _view_of(product, self._blanks):
                names = (name for name in self._source.nodes[position].input if self.tensors.get(name) == view.tensor)
                yield Traced(product, position, replace(view, mask=self._masks.get(view.tensor)), next(names, None))

    def _without_copy(self, source: Source, node: onnx.NodeProto) -> onnx.NodeProto:
        """A cast or a mask would copy a stand-in, so an Identity takes its place."""
        name = node.input[0] if node.op_type in ("Identity", "Transpose", "Cast") and node.input else ""
        if node.op_type == "Mul" and len(node.input) == 2:
            for weight, mask in (node.input, node.input[::-1]):
                if weight in self.tensors and _is_mask(source, mask, self.tensors[weight]):
                    name, self._masks[self.tensors[weight]] = weight, mask
                    break
        if name not in self.tensors or not node.output:
            return node
        self.tensors[node.output[0]] = self.tensors[name]
        self._passing.append(
            node if node.op_type == "Transpose" else onnx.helper.make_node("Identity", [name], node.output)
        )
        return self._passing[-1]

    def _alone(self, node: onnx.NodeProto) -> list[Product]:
        """With the first of its inputs that is no constant, whose rank has to be guessed."""
        source = self._source
        ranks = [self._blanks[self.tensors[name]].ndim for name in node.input if name in self.tensors]
        varying = [name for name in node.input if name and name not in self.tensors and name not in source.constants]
        if not ranks or not varying or not node.output:
            return []
        alone = onnx.NodeProto()
        alone.CopyFrom(node)
        alone.input[:] = ["" if name in varying and name != varying[0] else name for name in node.input]
        outputs = (Port(next(filter(None, node.output), ""), "", None),)
        for rank in dict.fromkeys((ranks[0], 3)):
            inputs = (Port(varying[0], "float32", (None,) * rank),)
            with suppress(SparsecError):
                return _products_in(replace(source, nodes=(*self._passing, alone), inputs=inputs, outputs=outputs))
        return []


def _products_in(source: Source) -> list[Product]:
    with blaming("importing"), np.errstate(all="ignore"):
        return products_of(import_model(source, Options()))


def _is_mask(source: Source, name: str, weight: str) -> bool:
    if name not in source.constants or source.constants[name].shape != source.constants[weight].shape:
        return False
    return bool(np.isin(stored(source, name), (0, 1)).all())


def _view_of(product: Product, blanks: Mapping[str, np.ndarray]) -> View | None:
    """The tensor's axes that the product's inputs step along come last. None if the weight was computed."""
    values = product.weight.values
    if not isinstance(values, np.ndarray):
        return None
    name = next((name for name, blank in blanks.items() if np.may_share_memory(values, blank)), None)
    if name is None:
        return None
    blank = blanks[name]
    has_window = product.convolve and values.shape == product.shape  # a transposed convolution's groups are a stack
    inner = [*range(2, values.ndim), 1] if has_window else [values.ndim - 1]  # blocks run along the channels
    if (values.shape, values.strides) == (blank.shape, blank.strides):
        return View(name, (*range(values.ndim - len(inner)), *inner), output_axes=values.ndim - len(inner))
    spans = [(values.strides[axis], values.strides[axis] * values.shape[axis]) for axis in inner]
    steps = [(axis, step) for axis, step in enumerate(blank.strides) if blank.shape[axis] > 1]
    inputs = list(dict.fromkeys(axis for low, high in spans for axis, step in steps if low <= step < high))
    outputs = [axis for axis in range(blank.ndim) if axis not in inputs]
    if not outputs or math.prod(blank.shape[axis] for axis in inputs) < 2:
        return None
    return View(name, (*outputs, *inputs), output_axes=len(outputs))
