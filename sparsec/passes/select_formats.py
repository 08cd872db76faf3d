"""Choose a format for each linear layer, and record why."""

from dataclasses import replace
from fnmatch import fnmatchcase

import tvm

from sparsec import ir
from sparsec.formats import Format, cpu_formats
from sparsec.hardware import Cpu
from sparsec.ops import Linear
from sparsec.options import Options
from sparsec.passes.graph import Graph, graph_pass
from sparsec.passes.shapes import tokens_of
from sparsec.plan import Candidate, LayerPlan
from sparsec.tuning.cost_model import predict_seconds

USUAL_TOKENS = 128  # what a dynamic token count is planned for


def select_formats(options: Options, cpu: Cpu) -> tvm.transform.Pass:
    def rewrite(graph: Graph) -> None:
        for var in graph:
            if (layer := graph.spec(var, Linear)) and not layer.format:
                tokens = tokens_of(var)
                chosen = _choose(layer, tokens if isinstance(tokens, int) else USUAL_TOKENS, options, cpu)
                graph.replace(var, ir.call(chosen, graph.arguments(var), var.ty))

    return graph_pass("SelectFormats", rewrite)


def _choose(layer: Linear, tokens: int, options: Options, cpu: Cpu) -> Linear:
    pattern = layer.pattern
    assert pattern

    def bid(format: Format) -> Candidate:
        if refusal := format.refusal(pattern):
            return Candidate(format.name, refusal=refusal)
        return Candidate(format.name, predict_seconds(format, pattern, max(tokens, 1), cpu), format.bytes(pattern))

    bids = sorted(((bid(format), format) for format in cpu_formats(cpu)), key=lambda pair: pair[0].seconds)
    named = (name for glob, name in options.layer_formats.items() if fnmatchcase(layer.origin.name, glob))
    asked = next(named, options.format)
    forced = [(offer, format) for offer, format in bids if offer.format.startswith(asked) and not offer.refusal]
    best, format = (forced or bids)[0]
    dense = next(offer for offer, _ in bids if offer.format == "dense")
    if forced:
        reason = f"{asked} was asked for"
    elif best is dense:
        reason = f"no sparse format is predicted to be faster at {pattern.sparsity:.0%} zeros"
    else:
        reason = f"{pattern.sparsity:.0%} zeros, {pattern.kind}: predicted {dense.seconds / best.seconds:.1f}x dense"
    offers = tuple(offer for offer, _ in bids)
    plan = LayerPlan(
        layer.origin, pattern, format.name, layer.fused, "; ".join((reason, *layer.notes)), best.bytes, tokens, offers
    )
    return replace(layer, format=format, plan=plan)
