"""Pack the weights of the few-token formats, and turn the operators that stayed in rows into calls of their kernels."""

import tvm

from sparsec import ir, progress
from sparsec.formats.few_tokens.base import RowFormat
from sparsec.hardware import Cpu
from sparsec.ops import Chain, Linear
from sparsec.passes.graph import Graph, graph_pass
from sparsec.passes.lower.few_token_calls import ANY_TOKENS, row_call
from sparsec.passes.lower.kernel_calls import bind_kernel
from sparsec.passes.shapes import tokens_of
from sparsec.schedules.cpu.few_tokens.layer import row_chain


def lower_rows(cpu: Cpu) -> tvm.transform.Pass:
    def rewrite(graph: Graph) -> None:
        variables = list(graph)
        for done, var in enumerate(variables):
            if chain := graph.spec(var, Chain):
                kernel, constants = row_chain(chain.epilogue, int(ir.shape_of(var)[-1]), cpu)
                bind_kernel(graph, var, kernel, [*graph.arguments(var), *map(ir.constant, constants), tokens_of(var)])
            elif (layer := graph.spec(var, Linear)) and isinstance(layer.format, RowFormat):
                progress.report("packing weights", done, len(variables))
                tokens = tokens_of(var)
                counts = range(tokens, tokens + 1) if isinstance(tokens, int) else ANY_TOKENS
                kernel, arguments = row_call(layer, layer.format, counts, cpu)
                names = (layer.origin.name, *layer.merged)
                bind_kernel(graph, var, kernel, [*graph.arguments(var), *arguments, tokens], names)

    return graph_pass("LowerRows", rewrite)
