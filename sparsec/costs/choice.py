"""Pick among a layer's offers, and say why. The same for every kind of layer and every target."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

from sparsec.offers import Offer
from sparsec.ops import Layer
from sparsec.options import Options, matches
from sparsec.plan import Candidate, LayerPlan

AnyLayer = TypeVar("AnyLayer", bound=Layer)

_WORTHWHILE = 0.95  # a prediction must beat dense by this much, so that its error cannot make "auto" a loss
_FEW_ZEROS = 0.2


def asked_format(name: str, options: Options) -> str:
    named = (asked for glob, asked in options.layer_formats.items() if matches(name, glob))
    return next(named, options.format)


def eligible(layer: Layer, offers: Iterable[Offer], options: Options) -> list[Offer]:
    """Those that were asked for if any can hold the layer, or else all that can. With few zeros, only dense ones."""
    able, asked = [offer for offer in offers if not offer.refusal], asked_format(layer.origin.name, options)
    dense = [offer for offer in able if offer.is_dense and _has_few_zeros(layer)]
    return [offer for offer in able if offer.answers(asked)] or dense or able


def choose(layer: AnyLayer, offers: Iterable[Offer], tokens: int, options: Options, withheld: bool = False) -> AnyLayer:
    """The layer with its format and its plan. It keeps the offers, which the tuner may measure.

    `withheld` says that some sparse format could hold it, but was not offered.
    """
    assert layer.pattern
    ranked = sorted(offers, key=lambda offer: offer.cost)
    asked = asked_format(layer.origin.name, options)
    allowed = eligible(layer, ranked, options)
    allowed = [offer for offer in allowed if offer.measured] or allowed
    best = allowed[0]
    if not best.measured:
        best = next((o for o in allowed if o.is_dense and o.cost * _WORTHWHILE <= best.cost), best)
    clauses = [*_reasons(layer, best, ranked, asked, withheld), *filter(None, [best.remark]), *layer.notes]
    candidates: dict[str, Candidate] = {}
    for offer in sorted(ranked, key=lambda offer: not offer.measured):
        candidates.setdefault(offer.format.name, offer.candidate)
    plan = LayerPlan(
        origin=layer.origin,
        pattern=layer.pattern,
        format=best.format.name,
        fused=layer.fused,
        reason="; ".join(clauses),
        bytes=best.bytes,
        tokens=tokens,
        dense=best.is_dense,
        candidates=tuple(sorted(candidates.values(), key=lambda candidate: candidate.seconds)),
    )
    chosen = replace(layer, method=best.method, format=best.format, second_copy=best.second_copy)
    return replace(chosen, plan=plan, offers=tuple(ranked))


def _reasons(layer: Layer, best: Offer, ranked: Sequence[Offer], asked: str, withheld: bool) -> list[str]:
    assert layer.pattern
    if best.answers(asked):
        return [f"{asked} was asked for"]
    how = "measured" if best.measured else "predicted"
    zeros = f"{layer.pattern.sparsity:.0%} zeros"
    dense = next((o for o in ranked if o.is_dense and o.measured == best.measured and not o.refusal), None)
    alone = all(offer.is_dense or offer.refusal for offer in ranked)
    if best.is_dense and alone and not withheld:
        reason = "no sparse format can hold it"
    elif best.is_dense and _has_few_zeros(layer):
        reason = f"{zeros} are too few for a sparse format to pay"
    elif best.is_dense:
        reason = f"no sparse format is {how} to be {'both smaller and ' * alone}faster at {zeros}"
    elif dense is None:
        reason = f"{zeros}, {layer.pattern.kind}: {how} to be the fastest"
    else:
        reason = f"{zeros}, {layer.pattern.kind}: {how} {dense.cost / max(best.cost, 1e-12):.1f}x dense"
    if asked == "auto":
        return [reason]
    refusal = next((o.refusal for o in ranked if o.answers(asked)), "it has no kernel for this kind of layer")
    return [f"{asked} cannot hold it, as {refusal}", reason]


def _has_few_zeros(layer: Layer) -> bool:
    return bool(layer.pattern and layer.pattern.sparsity < _FEW_ZEROS)
