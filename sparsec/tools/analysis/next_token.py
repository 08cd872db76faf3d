"""Predict a decoder's time for one token, after the prompt that the analysis is of."""

import math
from collections.abc import Mapping

from sparsec.compiler import Plan
from sparsec.description import decoder_of, signature_of
from sparsec.frontend.onnx.programs import General
from sparsec.ops import Layer
from sparsec.passes.graph import specs_of
from sparsec.passes.select.site import SINGLE_CALLS
from sparsec.tools.analysis.records import NextTokenAnalysis


def predict_next_token(plan: Plan, shapes: Mapping[str, tuple[int, ...]]) -> NextTokenAnalysis | None:
    """None unless the model is a decoder."""
    signature, rates = signature_of(plan, General()), plan.target.rates
    if not (decoder := decoder_of(plan, signature)):
        return None
    inputs, first = signature.inputs, decoder.caches[0]
    context = shapes[inputs[decoder.tokens].name][1] + shapes[inputs[first.input].name][first.axis]
    cache_bytes = context * sum(
        math.prod(filter(None, cache.shape))
        * (2 if plan.options.precision < 32 or "16" in inputs[cache.input].dtype else 4)
        for cache in decoder.caches
    )
    layers = specs_of(plan.ir_module, Layer)
    offers = [offer for layer in layers for offer in layer.offers if offer.format == layer.format]
    weights = sum(offer.other_seconds / SINGLE_CALLS["generation"] or offer.bytes / rates.bytes for offer in offers)
    seconds = weights + cache_bytes / rates.bytes
    return NextTokenAnalysis(context, cache_bytes, seconds, 1 / seconds)
