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
from sparsec.methods.cpu.feeds import Feed, note_scaling
from sparsec.methods.cpu.second_copy import with_second_copies
from sparsec.ops import Chain, Linear
from sparsec.ops.panels import FromPanels, InPanels, ToPanels
from sparsec.ops.quantised import IntegerLinear
from sparsec.passes.graph import Graph, Var
from sparsec.passes.lower.kernel_calls import bind_kernel, kernel_call
from sparsec.passes.lower.operators import Lowering, layer_at
from sparsec.passes.select.site import Site
from sparsec.passes.shapes import simplified
from sparsec.schedules.cpu.encodings.encoded import encoded
from sparsec.schedules.cpu.encodings.encoding import Encoding
from sparsec.schedules.cpu.encodings.widened import Widened
from sparsec.schedules.cpu.panel_chain import chain_kernel
from sparsec.schedules.cpu.panel_edges import from_panels_kernel, to_panels_kernel
from sparsec.schedules.cpu.panel_layer import Stage, layer_kernel
from sparsec.schedules.cpu.panels import PANEL, granule, panel_widths
from sparsec.sparsity.matrix import Matrix
from sparsec.sparsity.pattern import Pattern

_MOST_PANELS_A_THREAD = 8  # with more, the threads are level whatever the bands
_TILE_MULTIPLE, _LONGEST_TILE = 16, 2048  # offsets have 16 bits


class PanelMethod(CountedMethod):
    """The weight is cut into bands of rows, and a task is one band times one panel."""

    layout = "panels"
    multiply: ClassVar[Any] = None  # y += W x, for a format and its `Operands`

    def tasks(self, layer: Linear, format: Any, tokens: int, threads: int) -> np.ndarray:
        bands = np.add.reduceat(row_work(format, layer.weight), self._band_edges([layer], tokens, threads)[:-1])
        return np.tile(bands, min(math.ceil(tokens / PANEL), _MOST_PANELS_A_THREAD * threads))

    def feed(self, layer: Any, format: Any) -> Feed | None:
        """How its input is converted, if it is."""
        return None

    def lower(self, lowering: Lowering, var: Var, layer: Linear, format: Any) -> None:
        graph, options, cpu = lowering.graph, lowering.options, self.cpu
        if options.fuse and _is_side(graph, var):
            return  # the other half's kernel computes it
        tokens, x, *operands = graph.arguments(var)
        parts: list[tuple[Any, list[relax.Expr]]] = [(layer, operands)]
        if options.fuse and (side := _side_of(graph, var)) is not None:
            parts = [(layer, operands[1:]), (layer_at(graph, side), graph.arguments(side)[2:])]
        feed, onward = self.feed(layer, format), _onward_feed(graph, var) if options.fuse else None
        multiple = onward.conversion.group if onward else 1
        edges = self._band_edges([part for part, _ in parts], simplified(tokens), options.threads, multiple)
        source = feed.converted(lowering, tokens, x, var, cpu) if feed else x
        stages, arguments = [], [tokens, _features(x), _features(var), len(edges) - 1, source]
        for part, own_operands in parts:
            pair = encoded(part.format, part.stored)
            bands, steps = pack_bands(pair, part.weight, edges), Steps.of(part.epilogue)
            stages.append(Stage(pair, bands.dtypes, steps, part.method.multiply))
            arguments += [*map(ir.constant, (bands.table, bands.data, steps.constants())), *own_operands]
        names = tuple(name for part, _ in parts for name in part.names)
        widths, handover = panel_widths(simplified(tokens), cpu), onward.handover if onward else None
        kernel = layer_kernel(stages[0], next(iter(stages[1:]), None), handover, cpu, widths)
        if onward:  # the readers find this, and the graph drops the fp32 result that none of them then reads
            call = kernel_call(graph, kernel, [*arguments, *onward.constants()], onward.result(var), names)
            lowering.shared[onward, var] = graph.emit(call, var)
        else:
            bind_kernel(graph, var, *with_second_copies((kernel, arguments), parts, tokens, x, cpu), names)

    def _band_edges(self, layers: Sequence[Any], tokens: Size, threads: int | None, multiple: int = 1) -> list[int]:
        """Bands that these layers share. A module may be loaded with more threads, so there are always two or more."""
        work = np.sum([row_work(layer.format, layer.weight) for layer in layers], axis=0)
        workers = max(thread_count(threads), 2)
        panels = math.ceil(tokens / PANEL) if isinstance(tokens, int) else 1
        usual_rows = min(self.cpu.l2_bytes // (4 * 4 * PANEL * len(layers)), 1024)  # a quarter of L2 for the outputs
        multiple = math.lcm(multiple, *(layer.format.row_multiple for layer in layers))
        return cut(work, usual_rows, workers // math.gcd(workers, panels), multiple)


class PanelProduct(PanelMethod):
    """A new format gives `formats`, `walk` and `multiply`. Threads, epilogues and tuning then work with it."""

    has_tiles: ClassVar[bool] = False  # its formats have a field `tile`, and its kernel numbers them

    @abstractmethod
    def walk(self, format: Any, pattern: Pattern, vectors: int) -> Walk:
        """For a panel that is so many vectors wide."""

    def walk_of(self, format: Any, weight: Matrix, pattern: Pattern, vectors: int) -> Walk:
        """Where the weight's values matter too."""
        return self.walk(format, pattern, vectors)

    def refusal_in(self, encoding: Encoding) -> str | None:
        """Why the kernel of its `formats` cannot run this number type."""
        if encoding.word.inputs > 1:
            return f"it keeps single weights, and {encoding.name} multiplies {encoding.word.inputs} at once"
        if encoding.scales_tiles and not self.has_tiles:
            return f"it has no tiles of inputs, and {encoding.name} has a scale for each"
        if encoding.tile and encoding.tile % _TILE_MULTIPLE:
            return f"its tiles need groups of a multiple of {_TILE_MULTIPLE} inputs"
        return None

    def formats_in(self, encoding: Encoding, pattern: Pattern) -> Sequence[Any]:
        """Those that can hold this number type."""
        return () if self.refusal_in(encoding) else self.formats(1)

    def tile_for(self, encoding: Encoding, pattern: Pattern, caches: int = 1) -> int:
        """Inputs that fit the L1 cache so many times. A little more spares a short last tile."""
        if encoding.tile:
            return encoding.tile
        usual = caches * self.cpu.l1_bytes * 3 // 4 // (4 * encoding.stride)
        if not encoding.scales_tiles:
            return min(usual * 4 // 3 if usual < pattern.columns <= usual * 4 // 3 else usual, _LONGEST_TILE)
        tiles = math.ceil(pattern.columns / min(usual * 7 // 6, encoding.longest_tile(pattern.live_density)))
        return max(math.ceil(pattern.columns / max(tiles, 1) / _TILE_MULTIPLE), 1) * _TILE_MULTIPLE

    def work(self, site: Site, format: Any, tokens: int, density: float = 1.0) -> Work:
        def walk(vectors: int) -> Walk:
            return self.walk(format, site.pattern, vectors)

        return panel_work(walk, site.pattern, self.bytes(site, format), tokens, self.cpu, Widened(), granule(self.cpu))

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
        note_scaling(lowering, var, wrapper.inner)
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
    return side if private and graph.arguments(side)[1].same_as(x) and _feed(graph, side) == _feed(graph, var) else None


def _feed(graph: Graph, var: relax.Expr) -> Feed | None:
    layer: Any = layer_at(graph, var) if graph.spec(var, InPanels) else None
    return layer.method.feed(layer, layer.format) if layer else None


def _onward_feed(graph: Graph, var: Var) -> Feed | None:
    """That of all its readers, if a band of its result can be converted as soon as it is made."""
    readers = graph.users(var)
    feeds = {_feed(graph, reader) for reader in readers}
    if len(feeds) != 1 or not (feed := feeds.pop()) or feed.fits_grid or not _may_be_half(graph, var):
        return None
    needs_fp32 = any(var.same_as(operand) for reader in readers for operand in graph.arguments(reader)[2:])
    copied = any((layer := layer_at(graph, each)) and layer.second_copy for each in (var, *readers))
    return None if needs_fp32 or copied or not graph.is_read_only_by(var, readers) else feed


def _is_side(graph: Graph, var: Var) -> bool:
    user = graph.only_user(var)
    return user is not None and var.same_as(_side_of(graph, user)) and not _is_side(graph, user)


def _may_be_half(graph: Graph, var: relax.Expr) -> bool:
    layer = layer_at(graph, var) if graph.spec(var, InPanels) else None
    return layer is not None and not Steps.of(layer.epilogue).split_at_norm()[1]


def _features(panels: relax.Expr) -> Size:
    return ir.shape_of(panels)[1]
