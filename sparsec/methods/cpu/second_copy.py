"""A layer that is called both with many tokens and with one: which formats serve both, and when it is stored twice."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tvm import relax

from sparsec.hardware import Cpu
from sparsec.methods.cpu.few_tokens import Call
from sparsec.offers import Offer, SecondCopy
from sparsec.ops import Linear
from sparsec.passes.select.site import Site
from sparsec.schedules.cpu.few_tokens.switch import RowStage, switch_kernel

_FEW_TOKENS = 8
_TOLERATED_LOSS = 1.1  # with the usual tokens, for the sake of one token
_WORTH_A_COPY = 1.25
_LEAD = 1.5  # over dense, with one token


def with_second_copies(
    call: Call, parts: Sequence[tuple[Linear, Sequence[relax.Expr]]], tokens: relax.Expr, x: relax.Expr, cpu: Cpu
) -> Call:
    """Wrap a panel kernel's call, so that few tokens take the layer's second copy if it has one.

    The parts are the layer and its operands, and then those of the side layer that gives it its first operand.
    """
    copies: list[Any] = [layer.second_copy for layer, _ in parts if layer.second_copy]
    if len(copies) < len(parts):
        return call
    most = min(copy.most_tokens for copy in copies)
    stages, arguments = [], [*call[1], tokens, x]
    for (layer, operands), copy in zip(parts, copies, strict=True):
        kernel, own = copy.method.call(layer, copy.format, range(1, most + 1))
        stages.append(RowStage(kernel, len(operands), len(own)))
        arguments += [*operands, *own]
    return switch_kernel(call[0], stages, parts[0][0].weight.shape, most, cpu), arguments


def for_any_count(site: Site, offers: list[Offer]) -> list[Offer]:
    if not (site.is_linear and site.single_calls):
        return offers
    integer = [offer for offer in offers if offer.method.rounds_input]
    panels = [offer for offer in offers if offer.method.layout == "panels" and not offer.method.rounds_input]
    fastest = min(offer.seconds for offer in panels if not offer.refusal)
    panels = [o for o in panels if o.method.bits < 32 or not o.is_dense]  # fp32 rows are as good, and better for one
    rows = [
        replace(offer, reserve=not offer.is_dense and offer.seconds > _TOLERATED_LOSS * fastest)
        for offer in offers
        if offer.method.layout == "rows"
    ]
    few = min((offer for offer in rows if not offer.refusal), key=lambda offer: offer.other_seconds)
    if site.asked == "auto" and _needs_a_copy(site, [o for o in panels + rows if not o.reserve], few):
        panels = [offer if offer.refusal else _with_copy(site, offer, few) for offer in panels]
    return integer + panels + rows


def _needs_a_copy(site: Site, single: list[Offer], few: Offer) -> bool:
    """It doubles the bytes. Only text generation is worth that, or a layer that would lose its lead over dense."""
    alone = min((offer for offer in single if not offer.refusal), key=lambda offer: offer.cost)
    dense = next(offer for offer in single if offer.is_dense and offer.method.layout == "rows")
    speeds_generation = site.varies == "generation" and alone.other_seconds >= _WORTH_A_COPY * few.other_seconds
    keeps_lead = _LEAD * alone.other_seconds > dense.other_seconds and few.other_seconds < alone.other_seconds
    return not few.is_dense and (speeds_generation or keeps_lead)


def _with_copy(site: Site, offer: Offer, few: Offer) -> Offer:
    def seconds(bid: Any, tokens: int) -> float:
        return bid.method.seconds(site, bid.format, tokens)

    most = 1
    while most < _FEW_TOKENS and seconds(few, most + 1) < seconds(offer, most + 1):
        most += 1
    calls = "one token uses" if most == 1 else f"up to {most} tokens use"
    return replace(
        offer,
        bytes=offer.bytes + few.bytes,
        other_seconds=few.other_seconds,
        second_copy=SecondCopy(few.method, few.format, most),
        remark=f"{calls} a second copy, as {few.format.name}",
    )
