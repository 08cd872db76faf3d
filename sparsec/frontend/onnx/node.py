"""One ONNX node, as the function that imports it sees it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
from tvm import relax

from sparsec.errors import ModelError, UnsupportedError
from sparsec.frontend.onnx.graph import Graph
from sparsec.frontend.onnx.values import Value, dense, dtype_of, is_constant
from sparsec.ir import Size

if TYPE_CHECKING:
    from sparsec.frontend.onnx.scope import Scope

NEWEST_OPSET = 29  # a later version of an operator may mean something else
_REQUIRED: Any = object()


@dataclass(frozen=True)
class Node:
    """An error raised while it is imported is prefixed with its name, so a message starts with a verb."""

    proto: onnx.NodeProto
    name: str  # the file's, else its first output's
    opset: int  # of its domain
    position: int  # among the file's nodes
    inputs: Sequence[Value | None]  # as they were produced, so possibly Deferred
    graph: Graph
    scope: "Scope"

    @property
    def type(self) -> str:
        return self.proto.op_type

    def has(self, index: int) -> bool:
        return index < len(self.inputs) and self.inputs[index] is not None

    def wants(self, index: int) -> bool:
        """Whether the file names this output."""
        return index < len(self.proto.output) and bool(self.proto.output[index])

    def value(self, index: int) -> Value:
        if not self.has(index):
            raise ModelError(f"lacks its input number {index + 1}")
        return self.graph.resolve(self.inputs[index])

    def optional(self, index: int, default: Value = None) -> Value:
        return self.value(index) if self.has(index) else default

    def plus(self, value: Value, index: int) -> Value:
        """The value plus the optional input of this index, such as a bias."""
        return self.graph.apply("add", value, self.value(index)) if self.has(index) else value

    def values(self) -> list[Value]:
        return [self.value(index) for index in range(max(len(self.inputs), 1))]

    def tensor(self, index: int) -> relax.Expr:
        return self.graph.tensor(self.value(index))

    def shape(self, index: int) -> list[Size]:
        return self.graph.shape(self.value(index))

    def rank(self, index: int) -> int:
        return len(self.shape(index))

    def dtype(self, index: int) -> str:
        return dtype_of(self.value(index))

    def constant(self, index: int) -> np.ndarray:
        if not is_constant(value := self.value(index)):
            raise UnsupportedError(f"needs its input {self.proto.input[index]!r} to be a constant")
        return dense(value)

    def sizes(self, index: int, attribute: str = "", default: Any = _REQUIRED) -> Any:
        """The integers of an input, or of the attribute that held them in older opsets."""
        if attribute in self._attributes:
            found = self.attribute(attribute)
            return found if isinstance(found, list) else [found]
        if not self.has(index) and default is not _REQUIRED:
            return default
        return self.graph.sizes(self.value(index))

    def extents(self, index: int) -> list[Size]:
        """The integers of an input that gives a shape."""
        sizes = self.sizes(index)
        for size in sizes:
            self.graph.facts.require(size >= 0, f"sizes that are not negative in {self.proto.input[index]!r}")
        return self.graph.settle(sizes)

    def attribute(self, name: str, default: Any = _REQUIRED) -> Any:
        """Text is str, and a tensor is an array."""
        if name not in self._attributes:
            if default is _REQUIRED:
                raise ModelError(f"lacks its attribute {name!r}")
            return default
        return _plain(onnx.helper.get_attribute_value(self._attributes[name]))

    def choice(self, name: str, choices: Sequence[str]) -> str:
        """A text attribute, whose default is the first choice."""
        if (found := self.attribute(name, choices[0])) not in choices:
            raise UnsupportedError(f"has {name}={found!r}, and sparsec knows only {', '.join(choices)}")
        return found

    def axis(self, default: Any = _REQUIRED, rank: int | None = None) -> int:
        """The attribute "axis", counted from the front of the first input unless a rank is given."""
        return from_front(self.attribute("axis", default), self.rank(0) if rank is None else rank)

    def convert(self, op_type: str, *inputs: Value, **attributes: Any) -> Value:
        """The first output of a standard operator, with the newest opset's meaning, imported under this name."""
        names = ["" if value is None else f"{self.name}.{index}" for index, value in enumerate(inputs)]
        proto = onnx.helper.make_node(op_type, names, [self.name], self.proto.name, **attributes)
        return self.scope.convert(replace(self, proto=proto, opset=NEWEST_OPSET, inputs=inputs))[0]

    def renamed(self, suffix: str) -> "Node":
        """For one of several layers that the node holds."""
        proto = onnx.NodeProto()
        proto.CopyFrom(self.proto)
        proto.name = f"{self.name}/{suffix}"
        return replace(self, proto=proto)

    @cached_property
    def _attributes(self) -> dict[str, onnx.AttributeProto]:
        return {attribute.name: attribute for attribute in self.proto.attribute}


def from_front(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ModelError(f"names axis {axis} of a tensor of rank {rank}")
    return axis % rank


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return [_plain(entry) for entry in value] if isinstance(value, list) else value
