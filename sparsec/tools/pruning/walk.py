"""Run a model piece by piece in onnxruntime, keeping only the values that its later nodes need."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from sparsec.errors import InputError
from sparsec.frontend.onnx.reading.order import names_read
from sparsec.frontend.onnx.sessions import PORTABLE_IR_VERSION, open_session
from sparsec.frontend.onnx.source import Source
from sparsec.tools.pruning.tracing import stored
from sparsec.verify.reference import Feeds

Check = Callable[[], None]  # called often, so that it can end the work by raising


class Piece:
    """The nodes that compute the wanted values from the given ones."""

    def __init__(self, source: Source, given: Mapping[str, Any], wanted: Iterable[str]) -> None:
        """`given` has an example of each value."""
        self.wanted = list(dict.fromkeys(wanted))
        nodes = needed_nodes(source, given, self.wanted)
        read = dict.fromkeys([*(name for node in nodes for name in names_read(node)), *self.wanted])
        self._inputs = [name for name in read if name in given]
        graph = helper.make_graph(
            nodes,
            "piece",
            [_declared(name, given[name]) for name in self._inputs],
            [onnx.ValueInfoProto(name=name) for name in self.wanted],
        )
        self._session = _guarded("load", _session, _serialised(graph, source, read))

    def run(self, values: Mapping[str, Any]) -> dict[str, Any]:
        results = _guarded("run", self._session.run, self.wanted, {name: values[name] for name in self._inputs})
        return dict(zip(self.wanted, results, strict=True))


class Walk:
    """`source` may be replaced between steps, by one whose later layers have other weights."""

    def __init__(self, source: Source, batches: Sequence[Feeds], check: Check = lambda: None) -> None:
        self.source, self.values = source, [dict(feeds) for feeds in batches]
        self._left, self._check = list(source.nodes), check

    def reach(self, names: Iterable[str]) -> None:
        """Afterwards `values` has these for each batch. Each must be an input of a node that has not run."""
        missing = [name for name in names if name not in self.values[0]]
        if not missing:
            return
        done = needed_nodes(self.source, self.values[0], missing)
        made = {name for node in done for name in node.output if name}
        self._left = [node for node in self._left if made.isdisjoint(node.output)]
        live = {name for node in self._left for name in names_read(node)}.union(missing)
        piece = Piece(self.source, self.values[0], sorted(made & live))
        for at, values in enumerate(self.values):
            self._check()
            self.values[at] = {name: value for name, value in values.items() if name in live} | piece.run(values)


def needed_nodes(source: Source, given: Iterable[str], wanted: Iterable[str]) -> list[onnx.NodeProto]:
    known = set(given)
    needed, nodes = set(wanted) - known, []
    for node in reversed(source.nodes):
        if not needed.isdisjoint(node.output):
            nodes.append(node)
            needed.update(name for name in names_read(node) if name not in known)
    return nodes[::-1]


def _declared(name: str, value: Any) -> onnx.ValueInfoProto:
    if isinstance(value, list):
        return helper.make_tensor_sequence_value_info(name, helper.np_dtype_to_tensor_dtype(value[0].dtype), None)
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), [None] * np.ndim(value))


def _serialised(graph: onnx.GraphProto, source: Source, read: Iterable[str]) -> bytes:
    """Protobuf merges messages that follow one another, which spares several copies of all the weights."""
    opsets = [helper.make_opsetid(*entry) for entry in source.opsets.items()]
    header = helper.make_model(graph, opset_imports=opsets, ir_version=PORTABLE_IR_VERSION)
    tensors = (numpy_helper.from_array(stored(source, name), name) for name in read if name in source.constants)
    parts = (onnx.ModelProto(graph=onnx.GraphProto(initializer=[tensor])) for tensor in tensors)
    return b"".join(part.SerializeToString() for part in chain([header], parts))


def _session(model: bytes) -> Any:
    """With no arena, since the results outlive the session."""
    threads, config = len(os.sched_getaffinity(0)), {"session.intra_op.allow_spinning": "0"}
    return open_session(model, threads, config=config, enable_cpu_mem_arena=False)


def _guarded(verb: str, call: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return call(*arguments)
    except Exception as error:  # onnxruntime's errors have no common base
        said = " ".join(str(error).split())
        raise InputError(f"onnxruntime cannot {verb} the model with these inputs: {said:.400}") from error
