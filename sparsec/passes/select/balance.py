"""Record in each linear layer's plan how evenly its work divides among the threads."""

import math
from dataclasses import replace

import numpy as np
import tvm

from sparsec import ir
from sparsec.formats.bands import row_work
from sparsec.formats.few_tokens.base import RowFormat
from sparsec.formats.lookup import Lookup
from sparsec.hardware import Cpu, thread_count
from sparsec.ops import Linear
from sparsec.options import Options
from sparsec.passes.graph import Graph, graph_pass
from sparsec.passes.lower.panels import band_edges
from sparsec.schedules.cpu.panels import PANEL

_MOST_PANELS_A_THREAD = 8  # with more, the threads are level whatever the bands


def report_balance(options: Options, cpu: Cpu) -> tvm.transform.Pass:
    threads = thread_count(options.threads)

    def rewrite(graph: Graph) -> None:
        for var in graph if threads > 1 else ():
            layer = graph.spec(var, Linear)
            if not layer or isinstance(layer.format, Lookup):  # the work of that one depends on the input
                continue
            if layer.plan and layer.weight.nonzeros and layer.plan.tokens:
                plan = replace(
                    layer.plan, imbalance=_imbalance(_tasks(layer, layer.plan.tokens, threads, cpu), threads)
                )
                graph.replace(var, ir.call(replace(layer, plan=plan), graph.arguments(var), var.ty))

    return graph_pass("ReportBalance", rewrite)


def _tasks(layer: Linear, tokens: int, threads: int, cpu: Cpu) -> np.ndarray:
    """The work of each band of each panel."""
    format, weight = layer.format, layer.weight
    assert format
    if isinstance(format, RowFormat):
        return np.add.reduceat(format.row_work(weight), format.cuts(weight)[:-1])
    bands = np.add.reduceat(row_work(format, weight), band_edges([layer], tokens, threads, cpu)[:-1])
    return np.tile(bands, min(math.ceil(tokens / PANEL), _MOST_PANELS_A_THREAD * threads))


def _imbalance(tasks: np.ndarray, threads: int) -> float:
    """The busiest thread's work over the mean, when each task goes to the first thread that is free."""
    loads = np.zeros(threads)
    for task in tasks:
        loads[loads.argmin()] += task
    return float(loads.max() / loads.mean())
