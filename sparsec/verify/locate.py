"""Find the first layer whose answer differs, by compiling the model again with inner values as outputs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from sparsec.errors import SparsecError
from sparsec.frontend.onnx.reading.order import describe, names_read
from sparsec.frontend.onnx.source import Port, Source
from sparsec.verify import patience
from sparsec.verify.draws import is_random
from sparsec.verify.reference import Feeds, Reference, Unavailable
from sparsec.verify.tolerances import Tolerances

Rebuild = Callable[[Source], Any]  # compiles with the same options, and without verifying

_LAYERS = ("MatMul", "Gemm", "Conv", "Attention", "LSTM", "GRU", "RNN")
_MAX_PROBES = 200


class Locator:
    def __init__(self, source: Source, feeds: Feeds, tolerances: Tolerances, rebuild: Rebuild | None) -> None:
        self._source, self._feeds, self._tolerances, self._rebuild = source, feeds, tolerances, rebuild
        self._position = {name: index for index, node in enumerate(source.nodes) for name in node.output if name}
        self._varying = {port.name for port in source.inputs}
        for node in source.nodes:
            if any(name in self._varying for name in names_read(node)):
                self._varying.update(node.output)

    def explain(self, output: str) -> str:
        """A sentence on where the wrong output first goes wrong."""
        path = self._upstream(output, set())
        if not path:
            return ""
        try:
            return self._search(output, path)
        except (SparsecError, Unavailable, TimeoutError):
            return f"The last layer before it is {self._name(path)}."

    def extent(self, output: str) -> str:
        """For an output whose values cannot be compared: a sentence on how much of the way to it agrees."""
        entries = self._entries(self._upstream(output, set()), output)[:-1]
        try:
            wrong = self._wrong(entries) if entries else []
        except (SparsecError, Unavailable, TimeoutError):
            return ""
        if len(wrong) == len(entries):
            return ""
        sentence = f"In a second build, the inputs of {len(entries) - len(wrong)} of its {len(entries)} layers agree"
        if not wrong:
            return f"{sentence}."
        return (
            f"{sentence}; the first that does not comes from {describe(self._source.nodes[self._position[wrong[0]]])}."
        )

    def _entries(self, path: list[onnx.NodeProto], output: str) -> list[str]:
        """The values that enter layers exist in memory anyway, so exposing them leaves fusion as it was."""
        entries = [node.input[0] for node in path if _is_layer(node) and node.input[0] in self._position]
        return sorted({*entries, output} & (self._varying | {output}), key=lambda name: self._position.get(name, 0))

    def _search(self, output: str, path: list[onnx.NodeProto]) -> str:
        entries = self._entries(path, output)
        first = self._first_wrong(entries)
        if first is None:
            return (
                f"The last layer before it is {self._name(path)}. A fresh build of this file, with its layers' inputs "
                "exposed, agrees with onnxruntime. Either the module comes from another file, or a fusion is at fault: "
                "try --no-fuse."
            )
        stretch = self._upstream(first, set(entries[: entries.index(first)]))
        inner = [node.output[0] for node in stretch[-_MAX_PROBES:] if node.output[0] in self._varying - {first}]
        culprit = self._first_wrong([*inner, first]) if inner else first
        if culprit is None:
            return f"The first layer that differs is {self._name(stretch)}, and only when fused: try fuse=False."
        node = self._source.nodes[self._position[culprit]]
        before = self._upstream(culprit, set())
        if _is_layer(node) or not any(map(_is_layer, before)):
            return f"The first layer that differs is {self._name([node])}."
        return f"The first layer that differs is {self._name(before)}, or what follows it: {describe(node)} is wrong."

    def _first_wrong(self, names: Sequence[str]) -> str | None:
        return next(iter(self._wrong(names)), None)

    def _wrong(self, names: Sequence[str]) -> list[str]:
        if self._rebuild is None:
            raise Unavailable
        want = Reference(self._source, names).run(self._feeds)
        names = [name for name in names if isinstance(want[name], np.ndarray)]
        outputs = tuple(Port(name, want[name].dtype.name, None) for name in names)
        module = self._rebuild(replace(self._source, outputs=outputs))
        got = zip(names, patience.run_module(module, names, self._feeds, is_random(self._source)), strict=True)
        return [name for name, value in got if not self._tolerances.compare(name, value, want[name]).passed]

    def _upstream(self, name: str, stop: set[str]) -> list[onnx.NodeProto]:
        """The nodes that compute a value from those in `stop`, in the order in which they run."""
        found: set[int] = set()
        pending = [name]
        while pending:
            name = pending.pop()
            if name not in stop and (index := self._position.get(name)) is not None and index not in found:
                found.add(index)
                pending += names_read(self._source.nodes[index])
        return [self._source.nodes[index] for index in sorted(found)]

    def _name(self, nodes: list[onnx.NodeProto]) -> str:
        """Of the last layer among the nodes, as the layer table has it."""
        node = next((node for node in reversed(nodes) if _is_layer(node)), nodes[-1])
        weights = (name for name in node.input if name in self._source.constants and _is_layer(node))
        return f"{node.name or next(weights, node.output[0])!r} ({node.op_type})"


def _is_layer(node: onnx.NodeProto) -> bool:
    return any(kind in node.op_type for kind in _LAYERS)
