"""Record in each layer's plan how evenly its work divides among the threads."""

from dataclasses import replace

import numpy as np
import tvm

from sparsec import ir
from sparsec.hardware import thread_count
from sparsec.ops import Layer
from sparsec.options import Options
from sparsec.passes.graph import Graph, graph_pass


def report_balance(options: Options) -> tvm.transform.Pass:
    threads = thread_count(options.threads)

    def rewrite(graph: Graph) -> None:
        for var in graph if threads > 1 else ():
            layer = graph.spec(var, Layer)
            if layer and layer.method and layer.plan and layer.weight.nonzeros and layer.plan.tokens:
                if (tasks := layer.method.tasks(layer, layer.format, layer.plan.tokens, threads)) is not None:
                    plan = replace(layer.plan, imbalance=_imbalance(tasks, threads))
                    graph.replace(var, ir.call(replace(layer, plan=plan), graph.arguments(var), var.ty))

    return graph_pass("ReportBalance", rewrite)


def _imbalance(tasks: np.ndarray, threads: int) -> float:
    """The busiest thread's work over the mean, when each task goes to the first thread that is free."""
    loads = np.zeros(threads)
    for task in tasks:
        loads[loads.argmin()] += task
    return float(loads.max() / loads.mean())
