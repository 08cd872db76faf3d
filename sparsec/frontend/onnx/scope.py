"""The loop over the nodes of one graph, subgraph or function body."""

from collections import ChainMap, Counter, defaultdict
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import onnx
import tvm

from sparsec.errors import ModelError, SparsecError, UnsupportedError
from sparsec.frontend.onnx import evaluation, functions
from sparsec.frontend.onnx.graph import Graph
from sparsec.frontend.onnx.node import Node
from sparsec.frontend.onnx.reading.order import names_read
from sparsec.frontend.onnx.registry import converters
from sparsec.frontend.onnx.values import Deferred, Value, is_constant

# How TVM, numpy and our own unpacking react to a node whose inputs or attributes make no sense.
_MALFORMED = (tvm.error.InternalError, ValueError, TypeError, LookupError, ArithmeticError)


class _Located(Exception):
    """Carries an error that already names its node past the nodes that enclose it."""

    def __init__(self, error: SparsecError) -> None:
        self.error = error


class Scope:
    def __init__(
        self, graph: Graph, opsets: Mapping[str, int], values: MutableMapping[str, Value], parent: Node | None = None
    ) -> None:
        self.graph = graph
        self.opsets = opsets
        self.values = values
        self.producers: dict[str, onnx.NodeProto] = {}
        self.consumers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        self.defining: Node | None = None  # the node whose function body this is, or lies in
        self._parent = parent
        self._stored_names: dict[str, str] = {}

    def run(self, nodes: Sequence[onnx.NodeProto], outputs: Sequence[str]) -> list[Value]:
        """Folded constants are dropped after their last reader, as each may be as large as a weight."""
        live = live_nodes(nodes, outputs)
        for proto in live.values():
            self.producers.update(dict.fromkeys(proto.output, proto))
            for name in names_read(proto):
                self.consumers[name].append(proto)
        readers = Counter(outputs) + Counter({name: len(found) for name, found in self.consumers.items()})
        made = set()
        try:
            for position, proto in live.items():
                self._import(proto, position)
                made.update(proto.output)
                for name in names_read(proto):
                    readers[name] -= 1
                    if readers[name] == 0 and name in made:
                        self.values.pop(name, None)
        except _Located as located:
            if self._parent is not None:
                raise
            raise located.error from located.__cause__
        return [self._lookup(name) for name in outputs]

    def run_subgraph(self, node: Node, body: onnx.GraphProto, arguments: Sequence[Value] = ()) -> list[Value]:
        local = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in body.initializer}
        local.update(zip((port.name for port in body.input), arguments, strict=False))
        inner = Scope(self.graph, self.opsets, ChainMap(local, self.values), node)
        inner._stored_names, inner.defining = dict(self._stored_names), self.defining
        results = inner.run(body.node, [port.name for port in body.output])
        self._enter(node)
        return results

    def stored_name(self, name: str) -> str:
        """The name of the initializer that a folded constant came from."""
        return self._stored_names.get(name, name)

    def _import(self, proto: onnx.NodeProto, position: int) -> None:
        name = proto.name or next(iter(proto.output), proto.op_type)
        parent = self._parent
        if parent is not None:
            position = parent.position
        opset = self.opsets.get(proto.domain, 1)
        inputs: list[Value] = []
        node = Node(proto, name, opset, position, inputs, self.graph, self)
        self._enter(node)
        try:
            inputs += [self._lookup(name) if name else None for name in proto.input]
            results = evaluation.with_constants_folded(node, self.convert(node))
            for index, output in enumerate(proto.output):
                if output and index >= len(results):
                    raise UnsupportedError(f"asks for the output {output!r}, which sparsec does not compute")
                if output:
                    self._store(node, output, results[index])
        except SparsecError as error:
            raise _Located(type(error)(f"{_subject(node)} {error}")) from error
        except _MALFORMED as error:
            detail = str(error).strip().partition("\n")[0][:300]
            raise _Located(ModelError(f"{_subject(node)} cannot take its inputs or attributes: {detail}")) from error

    def convert(self, node: Node) -> Sequence[Value]:
        for converter in converters().get((node.proto.domain, node.type), ()):
            results: Any = converter(node)
            if results is not NotImplemented:
                return results if isinstance(results, tuple | list) else [results]
        body = functions.expand(node)
        if body is None:
            raise UnsupportedError("is not supported in this form")
        inner = Scope(self.graph, {**self.opsets, **body.opsets}, ChainMap(body.arguments, self.values), node)
        inner.defining = node
        inner._stored_names = {
            formal: self.stored_name(actual) for formal, actual in zip(body.inputs, node.proto.input, strict=False)
        }
        return inner.run(body.nodes, body.outputs)

    def _store(self, node: Node, name: str, value: Value) -> None:
        self.values[name] = value = np.asarray(value) if isinstance(value, np.generic) else value
        evaluation.check_growth(node, value)
        if node.inputs and (is_constant(value) or isinstance(value, Deferred)):
            source = max(zip(node.proto.input, node.inputs, strict=True), key=_likeness_to_a_weight)[0]
            self._stored_names[name] = self.stored_name(source)

    def _lookup(self, name: str) -> Value:
        if not name:
            return None
        if name not in self.values:
            raise ModelError(f"reads {name!r}, which nothing produces")
        return self.values[name]

    def _enter(self, node: Node) -> None:
        self.graph.node_name = node.name
        self.graph.facts.subject = _subject(node)


def live_nodes(nodes: Sequence[onnx.NodeProto], outputs: Iterable[str]) -> dict[int, onnx.NodeProto]:
    """Those that the outputs depend on, by position."""
    needed = set(outputs) - {""}
    live = []
    for position in reversed(range(len(nodes))):
        if not needed.isdisjoint(nodes[position].output):
            needed.update(filter(None, names_read(nodes[position])))
            live.append(position)
    return {position: nodes[position] for position in reversed(live)}


def _subject(node: Node) -> str:
    """A node of an operator's definition is not in the user's file, so the operator is named in its place."""
    if outer := node.scope.defining:
        return f"{_subject(outer)}, whose definition holds a {node.type},"
    return f"Node {node.name!r} ({node.type})"


def _likeness_to_a_weight(named: tuple[str, Value]) -> tuple[int, bool]:
    name, value = named
    return (value.size if is_constant(value) else 0), "mask" not in name
