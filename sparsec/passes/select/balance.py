"""Record in each layer's plan how evenly its work divides among the threads."""

from dataclasses import replace

import numpy as np

from sparsec.hardware import thread_count
from sparsec.ops import Layer
from sparsec.options import Options
from sparsec.passes.graph import Graph, block_pass


@block_pass
def report_balance(graph: Graph, options: Options) -> None:
    threads = thread_count(options.threads)
    for var, layer in graph.each(Layer) if threads > 1 else ():
        if layer.method and layer.plan and layer.weight.nonzeros and layer.plan.tokens:
            if (tasks := layer.method.tasks(layer, layer.format, layer.plan.tokens, threads)) is not None:
                plan = replace(layer.plan, imbalance=_imbalance(tasks, threads))
                graph.respecify(var, replace(layer, plan=plan))


def _imbalance(tasks: np.ndarray, threads: int) -> float:
    """The busiest thread's work over the mean, when each task goes to the first thread that is free."""
    loads = np.zeros(threads)
    for task in tasks:
        loads[loads.argmin()] += task
    return float(loads.max() / loads.mean())
