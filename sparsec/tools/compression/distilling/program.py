"""A network's ONNX graph as a differentiable function."""

import math
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor

from sparsec.tools.compression.distilling.operators import OPERATORS
from sparsec.tools.compression.network import Network
from sparsec.tools.pruning.grids import Grid
from sparsec.tools.pruning.sites import Site, attributes_of, readers_of
from sparsec.tools.pruning.tracing import stored
from sparsec.tools.pruning.walk import Piece, needed_nodes
from sparsec.verify.reference import Feeds


class Untrainable(Exception):
    """The graph has something that is not spelt out in PyTorch."""


class Program:
    """What comes before any layer, such as embeddings and masks, has no gradient, and is left to onnxruntime."""

    def __init__(self, network: Network, wanted: Collection[str], example: Feeds, device: torch.device) -> None:
        source, self._wanted, self._device = network.source, set(wanted), device
        following, nodes = {site.output for site in network.sites}, []
        for node in needed_nodes(source, example, wanted):
            if not following.isdisjoint([*node.input, *node.output]):
                following.update(filter(None, node.output))
                nodes.append(node)
        if missing := sorted({node.op_type for node in nodes if node.domain or node.op_type not in OPERATORS}):
            raise Untrainable(f"its operator {missing[0]} has no gradient here")
        nodes = _with_whole_gelus(nodes, source.constants, self._wanted)
        read = dict.fromkeys(name for node in nodes for name in node.input if name and name not in following)
        self.constants = {name: self.tensor(stored(source, name)) for name in read if name in source.constants}
        self._fed = [name for name in read if name in example]
        before = [name for name in read if name not in self.constants and name not in example]
        self._before = Piece(source, example, before) if before else None
        grids = {site.output: self._rounding(site, grid) for site, grid in network.grids.items()}
        last = {name: at for at, node in enumerate(nodes) for name in node.input}
        self._steps = [
            (node, _bound(node), grids.get(node.output[0]), [x for x in {*node.input} - self._wanted if last[x] == at])
            for at, node in enumerate(nodes)
        ]

    def tensor(self, array: np.ndarray) -> Tensor:
        """On a CPU it shares the array's memory, so nothing may write to it."""
        with warnings.catch_warnings(action="ignore"):  # that the array is read-only
            return torch.from_numpy(np.require(array, requirements=["C", "A"])).to(self._device)

    def run(self, feeds: Feeds, replaced: Mapping[str, Tensor] = {}) -> dict[str, Tensor]:
        start = {name: feeds[name] for name in self._fed} | (self._before.run(feeds) if self._before else {})
        values: dict[str, Any] = {**self.constants, **replaced, **{x: self.tensor(start[x]) for x in start}, "": None}
        rounded: dict[str, Tensor] = {}
        for node, call, rounding, spent in self._steps:
            arguments = [values[name] for name in node.input]
            if rounding:
                if node.input[0] not in rounded:
                    rounded = {node.input[0]: rounding(arguments[0])}
                arguments[0] = rounded[node.input[0]]
            result = call(*arguments)
            values.update(zip(node.output, result if isinstance(result, tuple) else [result], strict=False))
            for name in spent:
                values.pop(name, None)
        return {name: values[name] for name in self._wanted}

    def _rounding(self, site: Site, grid: Grid) -> Callable[[Any], Tensor]:
        step = self.tensor(grid.step * (np.ones(1) if grid.smoothing is None else grid.smoothing))
        step = step.float().reshape(
            -1, *[1] * (len(site.window.sizes) if site.window else -1 - site.weight.feature_axis)
        )

        def rounded(x: Tensor) -> Tensor:
            levels = torch.nn.functional.hardtanh(x / step, -grid.zero, 255 - grid.zero)
            levels.data.round_()  # unseen by the gradient
            return levels * step

        return rounded


def _bound(node: onnx.NodeProto) -> Callable[..., Any]:
    attributes = attributes_of(node) | ({"num_outputs": len(node.output)} if node.op_type == "Split" else {})
    return lambda *arguments: OPERATORS[node.op_type](*arguments, **attributes)


def _with_whole_gelus(
    nodes: Sequence[onnx.NodeProto], constants: Mapping[str, Any], wanted: Collection[str]
) -> list[onnx.NodeProto]:
    """Exporters spell GELU as five operators on the widest values, which would take a fifth of the time."""
    readers, producers = readers_of(nodes), {node.output[0]: node for node in nodes}

    def has(node: onnx.NodeProto, operator: str, number: float) -> bool:
        values = (constants[name] for name in node.input if name in constants)
        return node.op_type == operator and any(
            x.size == 1 and math.isclose(x.item(), number, rel_tol=1e-5) for x in values
        )

    replaced: dict[str, onnx.NodeProto | None] = {}
    for erf in (node for node in nodes if node.op_type == "Erf" and node.input[0] in producers):
        chain = [producers[erf.input[0]]]
        while (
            len(chain) < 5 and len(following := readers[chain[-1].output[0]]) == 1 and chain[-1].output[0] not in wanted
        ):
            chain += following
        x = chain[0].input[0]
        if len(chain) == 5 and has(chain[0], "Div", math.sqrt(2)) and has(chain[2], "Add", 1):
            if any(
                has(half, "Mul", 0.5) and gate.op_type == "Mul" and x in gate.input
                for half, gate in (chain[3:], chain[:2:-1])
            ):
                replaced |= dict.fromkeys(node.output[0] for node in chain)
                replaced[chain[-1].output[0]] = onnx.helper.make_node("Gelu", [x], chain[-1].output)
    return [new for node in nodes if (new := replaced.get(node.output[0], node))]
