"""Layers and chains on token panels, and the changes to and from that layout."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from tvm import relax

from sparsec import ir
from sparsec.costs.cost_model import Work
from sparsec.costs.panels import Walk, panel_work
from sparsec.epilogues.sequence import Steps
from sparsec.formats.bands import cut, pack_bands, row_work
from sparsec.hardware import Cpu, thread_count
from sparsec.ir import Size
from sparsec.methods.cpu.base import CountedMethod
from sparsec.methods.cpu.second_copy import with_second_copies
from sparsec.methods.method import ListedMethod
from sparsec.ops import Chain, Linear
from sparsec.ops.panels import FromPanels, InPanels, ToPanels
from sparsec.ops.quantised import IntegerLinear
from sparsec.passes.graph import Graph, Var
from sparsec.passes.lower.kernel_calls import bind_kernel
from sparsec.passes.lower.operators import Lowering, layer_at
from sparsec.passes.select.site import Site
from sparsec.passes.shapes import simplified
from sparsec.schedules.cpu.panel_chain import chain_kernel
from sparsec.schedules.cpu.panel_edges import from_panels_kernel, to_panels_kernel
from sparsec.schedules.cpu.panel_layer import Stage, layer_kernel
from sparsec.schedules.cpu.panels import PANEL, panel_widths
from sparsec.sparsity.pattern import Pattern

_MOST_PANELS_A_THREAD = 8  # with more, the threads are level whatever the bands


class PanelMethod(ListedMethod):
    """The weight is cut into bands of rows, and a task is one band times one panel."""

    layout = "panels"
    multiply: ClassVar[Any] = None  # y += W x, for a format and its `Operands`
    cpu: Cpu

    def tasks(self, layer: Linear, format: Any, tokens: int, threads: int) -> np.ndarray:
        bands = np.add.reduceat(row_work(format, layer.weight), self._band_edges([layer], tokens, threads)[:-1])
        return np.tile(bands, min(math.ceil(tokens / PANEL), _MOST_PANELS_A_THREAD * threads))

    def lower(self, lowering: Lowering, var: Var, layer: Linear, format: Any) -> None:
        graph, options, cpu = lowering.graph, lowering.options, self.cpu
        if options.fuse and _is_side(graph, var):
            return  # the other half's kernel computes it
        tokens, x, *operands = graph.arguments(var)
        parts: list[tuple[Any, list[relax.Expr]]] = [(layer, operands)]
        if options.fuse and (side := _side_of(graph, var)) is not None:
            parts = [(layer, operands[1:]), (layer_at(graph, side), graph.arguments(side)[2:])]
        edges = self._band_edges([part for part, _ in parts], simplified(tokens), options.threads)
        stages, arguments = [], [tokens, _features(x), _features(var), len(edges) - 1, x]
        for part, own_operands in parts:
            bands, steps = pack_bands(part.format, part.weight, edges, part.stored), Steps.of(part.epilogue)
            stages.append(Stage(part.format, bands.dtypes, steps, part.method.multiply))
            arguments += [*map(ir.constant, (bands.table, bands.data, steps.constants())), *own_operands]
        names = tuple(name for part, _ in parts for name in (part.origin.name, *part.merged))
        kernel = layer_kernel(stages[0], next(iter(stages[1:]), None), cpu, panel_widths(simplified(tokens), cpu))
        bind_kernel(graph, var, *with_second_copies((kernel, arguments), parts, tokens, x, cpu), names)

    def _band_edges(self, layers: Sequence[Any], tokens: Size, threads: int | None) -> list[int]:
        """Bands that these layers share. A module may be loaded with more threads, so there are always two or more."""
        work = np.sum([row_work(layer.format, layer.weight) for layer in layers], axis=0)
        workers = max(thread_count(threads), 2)
        panels = math.ceil(tokens / PANEL) if isinstance(tokens, int) else 1
        usual_rows = min(self.cpu.l2_bytes // (4 * 4 * PANEL * len(layers)), 1024)  # a quarter of L2 for the outputs
        multiple = math.lcm(*(layer.format.row_multiple for layer in layers))
        return cut(work, usual_rows, workers // math.gcd(workers, panels), multiple)


class PanelProduct(PanelMethod, CountedMethod):
    """A new format gives `formats`, `walk` and `multiply`. Threads, epilogues and tuning then work with it."""

    @abstractmethod
    def walk(self, format: Any, pattern: Pattern, vectors: int) -> Walk:
        """For a panel that is so many vectors wide."""

    def work(self, site: Site, format: Any, tokens: int, density: float = 1.0) -> Work:
        def walk(vectors: int) -> Walk:
            return self.walk(format, site.pattern, vectors)

        return panel_work(walk, site.pattern, self.bytes(site, format), tokens, self.cpu)

    def in_reserve(self, site: Site, format: Any) -> bool:
        return isinstance(site.layer, IntegerLinear)


def lower_conversion(cpu: Cpu, lowering: Lowering, var: Var) -> None:
    graph = lowering.graph
    if graph.spec(var, ToPanels):
        tokens, rows = graph.arguments(var)
        bind_kernel(graph, var, to_panels_kernel(cpu), [tokens, _features(var), rows])
    elif read := graph.spec(var, FromPanels):
        tokens, panels = graph.arguments(var)
        sizes = [tokens, ir.shape_of(var)[-1], read.start, _features(panels)]
        bind_kernel(graph, var, from_panels_kernel(), [*sizes, panels])


def lower_chain(cpu: Cpu, lowering: Lowering, var: Var) -> None:
    graph = lowering.graph
    if (wrapper := graph.spec(var, InPanels)) and isinstance(wrapper.inner, Chain):
        (tokens, *tensors), steps = graph.arguments(var), Steps.of(wrapper.inner.epilogue)
        parts = [word for pair in zip(tensors, wrapper.starts, strict=True) for word in (*pair, _features(pair[0]))]
        kernel = chain_kernel(steps, cpu, panel_widths(simplified(tokens), cpu))
        bind_kernel(graph, var, kernel, [tokens, _features(var), ir.constant(steps.constants()), *parts])


def _side_of(graph: Graph, var: Var) -> Var | None:
    """The other half of a gated layer: it has the same input, and only this layer's first operand needs it."""
    if not _may_be_half(graph, var):
        return None
    _, x, *operands = graph.arguments(var)
    if not operands or not _may_be_half(graph, side := operands[0]):
        return None
    private = graph.is_read_only_by(side, [var]) and not any(map(side.same_as, operands[1:]))
    return side if private and graph.arguments(side)[1].same_as(x) else None


def _is_side(graph: Graph, var: Var) -> bool:
    user = graph.only_user(var)
    return user is not None and var.same_as(_side_of(graph, user)) and not _is_side(graph, user)


def _may_be_half(graph: Graph, var: relax.Expr) -> bool:
    layer = layer_at(graph, var) if graph.spec(var, InPanels) else None
    return layer is not None and not Steps.of(layer.epilogue).split_at_norm()[1]


def _features(panels: relax.Expr) -> Size:
    return ir.shape_of(panels)[1]
