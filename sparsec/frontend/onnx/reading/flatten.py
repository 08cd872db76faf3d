"""Copy a model's nodes with local functions inlined, every value named once, and all constants set aside."""

from collections import ChainMap, Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import onnx
from onnx import AttributeProto, NodeProto, numpy_helper

from sparsec.errors import ModelError
from sparsec.frontend.onnx.reading import order, tensors
from sparsec.frontend.onnx.reading.limits import MAX_NESTING, MAX_NODES
from sparsec.frontend.onnx.reading.order import describe
from sparsec.frontend.onnx.reading.storage import Storage
from sparsec.frontend.onnx.source import Constant


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


@dataclass(frozen=True)
class _Scope:
    names: ChainMap[str, str]  # as written -> unique in the whole model
    depth: int = 0
    prefix: str = ""  # of the names of inlined nodes
    arguments: Mapping[str, tuple[AttributeProto, "_Scope"]] = field(default_factory=dict)  # of the function call


class Flattener:
    """The main graph's values keep their names. It only reads the model."""

    def __init__(self, model: onnx.ModelProto, storage: Storage) -> None:
        self.constants: dict[str, Constant] = {}
        self._storage = storage
        self._functions = {(domain_of(f.domain), f.name, f.overload): f for f in model.functions}
        self._sizes: dict[tuple[str, str, str], int] = {}
        self._taken: set[str] = set()
        self._clashes: Counter[str] = Counter()
        self._visited = 0
        _check_count(self._size(model.graph.node, 0))
        self.nodes = self._graph(model.graph, _Scope(ChainMap()))

    def _size(self, nodes: Iterable[NodeProto], depth: int) -> int:
        """How many nodes inlining will visit, found without inlining."""
        _check_depth(depth)
        total = 0
        for node in nodes:
            total += 1 + sum(self._size(graph.node, depth + 1) for graph in order.subgraphs(node))
            if (key := _callee(node)) in self._functions:
                if key not in self._sizes:
                    self._sizes[key] = self._size(self._functions[key].node, depth + 1)
                total += self._sizes[key]
        return total

    def _graph(self, graph: onnx.GraphProto, scope: _Scope) -> list[NodeProto]:
        stored = [tensor.name for tensor in graph.initializer] + [t.values.name for t in graph.sparse_initializer]
        defaults = set(stored)
        inputs = [value.name for value in graph.input if value.name not in defaults]
        self._define([*stored, *inputs, *_outputs(graph.node)], scope)
        for dense in graph.initializer:
            array = tensors.dense(f"the initializer {dense.name!r}", dense, self._storage)
            self.constants[scope.names[dense.name]] = array
        for sparse in graph.sparse_initializer:
            name = sparse.values.name
            self.constants[scope.names[name]] = tensors.sparse(
                f"the sparse initializer {name!r}", sparse, self._storage
            )
        for output in graph.output:
            if not scope.names.get(output.name):
                raise ModelError(f"nothing in the graph computes its output {output.name!r}")
        return order.sort(list(self._body(graph.node, scope)))

    def _define(self, names: Iterable[str], scope: _Scope) -> None:
        for name in names:
            if not name or not isinstance(name, str):  # protobuf gives bytes for broken UTF-8
                raise ModelError(f"a value has the invalid name {name!r}")
            if name in scope.names.maps[0]:
                raise ModelError(f"the value {name!r} is defined twice")
            unique = wanted = scope.prefix + name
            while unique in self._taken:
                self._clashes[wanted] += 1
                unique = f"{wanted}_{self._clashes[wanted]}"
            self._taken.add(unique)
            scope.names[name] = unique

    def _body(self, nodes: Iterable[NodeProto], scope: _Scope) -> Iterator[NodeProto]:
        _check_depth(scope.depth)
        for node in nodes:
            self._visited += 1
            _check_count(self._visited)  # graphs passed as attributes escape `_size`
            if not all(isinstance(text, str) for text in (node.name, node.op_type, node.domain)):
                raise ModelError(f"{describe(node)} has a name that is not UTF-8")
            for name in node.input:
                if name and name not in scope.names:
                    raise ModelError(f"{describe(node)} reads {name!r}, which nothing in the graph defines")
            inputs = [name and scope.names[name] for name in node.input]
            outputs = [name and scope.names[name] for name in node.output]
            attributes = dict(_attributes(node, scope))
            if function := self._functions.get(_callee(node)):
                prefix = f"{scope.prefix}{node.name or node.op_type}/"
                defaults = {value.name: (value, scope) for value in function.attribute_proto}
                inner = _Scope(ChainMap(), scope.depth + 1, prefix, defaults | attributes)
                yield from self._inline(node, function, inputs, outputs, inner)
            elif _callee(node)[:2] == ("", "Constant") and len(outputs) == 1:
                values = {name: attribute for name, (attribute, _) in attributes.items()}
                self.constants[outputs[0]] = tensors.of_constant_node(describe(node), values, self._storage)
            else:
                copy = NodeProto(op_type=node.op_type, domain=domain_of(node.domain), input=inputs, output=outputs)
                copy.name = node.name and scope.prefix + node.name
                for name, (attribute, home) in attributes.items():
                    self._copy(describe(node), attribute, copy.attribute.add(), replace(home, depth=scope.depth))
                    copy.attribute[-1].name = name
                yield copy

    def _inline(
        self, call: NodeProto, function: onnx.FunctionProto, inputs: list[str], outputs: list[str], scope: _Scope
    ) -> Iterator[NodeProto]:
        if len(inputs) > len(function.input) or len(outputs) > len(function.output):
            raise ModelError(f"{describe(call)} has more inputs or outputs than the function that it calls")
        scope.names.update(dict.fromkeys(function.input, "") | dict(zip(function.input, inputs, strict=False)))
        self._define(_outputs(function.node), scope)
        computed = set(_outputs(function.node))
        for formal, actual in zip(function.output, outputs, strict=False):
            if formal not in scope.names:
                raise ModelError(f"nothing in the function {function.name!r} computes its output {formal!r}")
            if actual and formal in computed:
                computed.remove(formal)
                scope.names[formal] = actual
            elif actual:  # an input that is handed straight back, or a value returned twice
                yield NodeProto(op_type="Identity", input=[scope.names[formal]], output=[actual])
        yield from self._body(function.node, scope)

    def _copy(self, what: str, attribute: AttributeProto, copy: AttributeProto, scope: _Scope) -> None:
        if attribute.HasField("g"):
            copy.type = AttributeProto.GRAPH
            self._subgraph(attribute.g, copy.g, scope)
        elif attribute.graphs:
            copy.type = AttributeProto.GRAPHS
            for graph in attribute.graphs:
                self._subgraph(graph, copy.graphs.add(), scope)
        elif attribute.HasField("t"):
            copy.type = AttributeProto.TENSOR
            array = tensors.dense(f"the attribute {attribute.name!r} of {what}", attribute.t, self._storage)
            copy.t.CopyFrom(numpy_helper.from_array(array))
        else:
            copy.CopyFrom(attribute)

    def _subgraph(self, graph: onnx.GraphProto, copy: onnx.GraphProto, outer: _Scope) -> None:
        scope = replace(outer, names=outer.names.new_child(), depth=outer.depth + 1)
        copy.name = "body"
        copy.node.extend(self._graph(graph, scope))
        for value in graph.input:
            if scope.names[value.name] not in self.constants:
                copy.input.add(name=scope.names[value.name], type=value.type)
        for value in graph.output:
            copy.output.add(name=scope.names[value.name], type=value.type)


def _callee(node: NodeProto) -> tuple[str, str, str]:
    return domain_of(node.domain), node.op_type, node.overload


def _outputs(nodes: Sequence[NodeProto]) -> Iterator[str]:
    return (name for node in nodes for name in node.output if name)


def _attributes(node: NodeProto, scope: _Scope) -> Iterator[tuple[str, tuple[AttributeProto, _Scope]]]:
    """Each attribute's value, with the scope in which it was written."""
    for attribute in node.attribute:
        if not isinstance(attribute.name, str):
            raise ModelError(f"{describe(node)} has an attribute whose name is not UTF-8")
        if not attribute.ref_attr_name:
            yield attribute.name, (attribute, scope)
        elif attribute.ref_attr_name in scope.arguments:
            yield attribute.name, scope.arguments[attribute.ref_attr_name]


def _check_depth(depth: int) -> None:
    if depth > MAX_NESTING:
        raise ModelError(f"subgraphs or functions are nested more than {MAX_NESTING} deep, or a function calls itself")


def _check_count(count: int) -> None:
    if count > MAX_NODES:
        raise ModelError(f"the graph has {count:,} nodes with its functions inlined; the limit is {MAX_NODES:,}")
