"""Pack the weights, and turn the operators on token panels into calls of their kernels."""

import math
from collections.abc import Sequence

import numpy as np
import tvm
from tvm import relax

from sparsec import ir, progress
from sparsec.epilogues.sequence import Steps
from sparsec.formats.bands import cut, pack_bands, row_work
from sparsec.hardware import Cpu, thread_count
from sparsec.ir import Size
from sparsec.ops import Chain, Linear
from sparsec.ops.panels import FromPanels, InPanels, ToPanels
from sparsec.options import Options
from sparsec.passes.graph import Graph, Var, graph_pass
from sparsec.passes.lower.few_token_calls import with_second_copies
from sparsec.passes.lower.kernel_calls import bind_kernel
from sparsec.passes.shapes import simplified
from sparsec.schedules.cpu.panel_chain import chain_kernel
from sparsec.schedules.cpu.panel_edges import from_panels_kernel, to_panels_kernel
from sparsec.schedules.cpu.panel_layer import Stage, layer_kernel
from sparsec.schedules.cpu.panels import PANEL, panel_widths


def lower_panels(options: Options, cpu: Cpu) -> tvm.transform.Pass:
    def rewrite(graph: Graph) -> None:
        # Last to first, so that a gated layer finds its other half not yet lowered.
        variables = list(graph)[::-1]
        for done, var in enumerate(variables):
            if graph.spec(var, ToPanels):
                tokens, rows = graph.arguments(var)
                bind_kernel(graph, var, to_panels_kernel(cpu), [tokens, _features(var), rows])
            elif read := graph.spec(var, FromPanels):
                tokens, panels = graph.arguments(var)
                sizes = [tokens, ir.shape_of(var)[-1], read.start, _features(panels)]
                bind_kernel(graph, var, from_panels_kernel(), [*sizes, panels])
            elif isinstance(inner := _inner(graph, var), Chain):
                _lower_chain(graph, var, inner, cpu)
            elif isinstance(inner, Linear):
                progress.report("packing weights", done, len(variables))
                _lower_layer(graph, var, inner, options, cpu)

    return graph_pass("LowerPanels", rewrite)


def band_edges(layers: Sequence[Linear], tokens: Size, threads: int | None, cpu: Cpu) -> list[int]:
    """Bands that these layers share. A module may be loaded with more threads, so there are always two or more."""
    formats = [layer.format for layer in layers if layer.format]
    work = np.sum([row_work(format, layer.weight) for format, layer in zip(formats, layers, strict=True)], axis=0)
    workers = max(thread_count(threads), 2)
    panels = math.ceil(tokens / PANEL) if isinstance(tokens, int) else 1
    usual_rows = min(cpu.l2_bytes // (4 * 4 * PANEL * len(layers)), 1024)  # a quarter of L2 for the outputs
    multiple = math.lcm(*(format.row_multiple for format in formats))
    return cut(work, usual_rows, workers // math.gcd(workers, panels), multiple)


def _lower_chain(graph: Graph, var: Var, chain: Chain, cpu: Cpu) -> None:
    tokens, *tensors = graph.arguments(var)
    wrapper, steps = graph.spec(var, InPanels), Steps.of(chain.epilogue)
    assert wrapper
    parts = [word for pair in zip(tensors, wrapper.starts, strict=True) for word in (*pair, _features(pair[0]))]
    kernel = chain_kernel(steps, cpu, panel_widths(simplified(tokens), cpu))
    bind_kernel(graph, var, kernel, [tokens, _features(var), ir.constant(steps.constants()), *parts])


def _lower_layer(graph: Graph, var: Var, layer: Linear, options: Options, cpu: Cpu) -> None:
    tokens, x, *operands = graph.arguments(var)
    parts = [(layer, operands)]
    if options.fuse and (side := _side_layer(graph, var, layer)):
        parts = [(layer, operands[1:]), (side, graph.arguments(operands[0])[2:])]
    edges = band_edges([part for part, _ in parts], simplified(tokens), options.threads, cpu)
    stages, arguments = [], [tokens, _features(x), _features(var), len(edges) - 1, x]
    for part, own_operands in parts:
        assert part.format
        bands, steps = pack_bands(part.format, part.weight, edges, part.stored), Steps.of(part.epilogue)
        stages.append(Stage(part.format, bands.dtypes, steps))
        arguments += [*map(ir.constant, (bands.table, bands.data, steps.constants())), *own_operands]
    widths = panel_widths(simplified(tokens), cpu)
    names = tuple(name for part, _ in parts for name in (part.origin.name, *part.merged))
    kernel = layer_kernel(stages[0], next(iter(stages[1:]), None), cpu, widths)
    bind_kernel(graph, var, *with_second_copies((kernel, arguments), parts, tokens, x, cpu), names)


def _side_layer(graph: Graph, var: Var, layer: Linear) -> Linear | None:
    """The other half of a gated layer: it has the same input, and only this layer's first operand needs it."""
    _, x, *operands = graph.arguments(var)
    side = _inner(graph, operands[0]) if operands else None
    if not isinstance(side, Linear) or any(Steps.of(half.epilogue).split_at_norm()[1] for half in (layer, side)):
        return None
    private = graph.is_read_only_by(operands[0], [var]) and not any(map(operands[0].same_as, operands[1:]))
    return side if private and graph.arguments(operands[0])[1].same_as(x) else None


def _inner(graph: Graph, var: relax.Expr) -> object:
    wrapper = graph.spec(var, InPanels)
    return wrapper and wrapper.inner


def _features(panels: relax.Expr) -> Size:
    return ir.shape_of(panels)[1]
