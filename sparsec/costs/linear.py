"""The offers for a linear layer on a CPU."""

from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from typing import Literal

from sparsec.costs.choice import asked_format
from sparsec.costs.cost_model import predict_seconds
from sparsec.costs.work import stored_bytes
from sparsec.formats import Format, cpu_formats, row_formats
from sparsec.formats.few_tokens.gathered import Switched
from sparsec.formats.interleaved import Interleaved
from sparsec.formats.narrow import VALUE_BYTES
from sparsec.formats.register_tiles import RegisterTiles
from sparsec.hardware import Cpu, thread_count
from sparsec.offers import Offer, SecondCopy
from sparsec.ops import Linear
from sparsec.options import Options
from sparsec.sparsity.pattern import Pattern

USUAL_TOKENS = 128  # what a token count that varies is planned for

SINGLE_CALLS = {"fixed": 0, "sequence": 0, "batch": 4, "generation": 64}  # for each call with the usual tokens
_RECTIFIED_DENSITIES = (0.9, 0.5, 0.1)  # what a ReLU lets through is known only at run time
_FEW_TOKENS = 8
_MANY_TOKENS = 48  # from here on, token panels serve the neighbouring layers too
_TOLERATED_LOSS = 1.1  # with the usual tokens, for the sake of one token
_WORTH_A_COPY = 1.25
_SHARING_DENSITY = 0.15  # below it, rows have too few columns in common to repay the matching
_GATHERING_DENSITY = 0.35  # above it, interleaved slices measured slower than dense or register tiles
_LEAD = 1.5  # over dense, with one token


@dataclass(frozen=True)
class Demand:
    """How a layer will be called."""

    tokens: int
    varies: Literal["fixed", "sequence", "batch", "generation"] = "fixed"
    rectified: bool = False  # its input comes from a ReLU
    cached: bool = False  # the model is small enough to stay in the last-level cache


def linear_offers(layer: Linear, demand: Demand, options: Options, cpu: Cpu) -> list[Offer]:
    assert layer.pattern
    bidder = _Bidder(layer.pattern, VALUE_BYTES[layer.stored], demand, cpu)
    asked = asked_format(layer.origin.name, options)
    panels = [bidder.offer(format) for format in cpu_formats(cpu)]
    if layer.pattern.live_density < _SHARING_DENSITY:
        panels = [o for o in panels if o.answers(asked) or not isinstance(o.format, RegisterTiles)]
    rows = [bidder.offer(format) for format in row_formats(cpu, thread_count(options.threads))]
    switches = demand.rectified and demand.tokens == 1
    rows = [offer for offer in rows if switches or asked == offer.format.name or not isinstance(offer.format, Switched)]
    on_request = [offer for offer in rows if offer.answers(asked) and not any(o.answers(asked) for o in panels)]
    if not SINGLE_CALLS[demand.varies] or layer.pattern.live_density > _GATHERING_DENSITY:
        panels = [offer for offer in panels if not isinstance(offer.format, Interleaved)]
    if not SINGLE_CALLS[demand.varies]:
        return panels + (rows if demand.tokens < _MANY_TOKENS else on_request)
    fastest = min(offer.seconds for offer in panels)
    panels = [offer for offer in panels if not offer.is_dense]  # dense rows are as good, and far better for one
    versatile = [o for o in rows if o.seconds <= _TOLERATED_LOSS * fastest or o.is_dense or o in on_request]
    if asked == "auto" and _needs_a_copy(panels + versatile, rows, demand):
        panels = [bidder.with_second_copy(offer, _best_for_one(rows)) for offer in panels]
    return panels + versatile


def _needs_a_copy(single: list[Offer], rows: list[Offer], demand: Demand) -> bool:
    """It doubles the bytes. Only text generation is worth that, or a layer that would lose its lead over dense."""
    alone, few = min(single, key=lambda offer: offer.cost), _best_for_one(rows)
    dense = next(offer for offer in rows if offer.is_dense)
    speeds_generation = demand.varies == "generation" and alone.other_seconds >= _WORTH_A_COPY * few.other_seconds
    keeps_lead = _LEAD * alone.other_seconds > dense.other_seconds and few.other_seconds < alone.other_seconds
    return not few.is_dense and (speeds_generation or keeps_lead)


def _best_for_one(rows: list[Offer]) -> Offer:
    return min((offer for offer in rows if not offer.refusal), key=lambda offer: offer.other_seconds)


@dataclass(frozen=True)
class _Bidder:
    pattern: Pattern
    value_bytes: int
    demand: Demand
    cpu: Cpu

    def offer(self, format: Format) -> Offer:
        if refusal := format.refusal(self.pattern):
            return Offer(format, refusal=refusal)
        seconds = self._seconds(format, self.demand.tokens)
        size = stored_bytes(format, self.pattern, self.value_bytes)
        return Offer(format, seconds, size, other_seconds=self._single_calls(format))

    def with_second_copy(self, offer: Offer, few: Offer) -> Offer:
        if offer.is_dense or offer.refusal:
            return offer
        most = 1
        while most < _FEW_TOKENS and self._seconds(few.format, most + 1) < self._seconds(offer.format, most + 1):
            most += 1
        calls = "one token uses" if most == 1 else f"up to {most} tokens use"
        return replace(
            offer,
            bytes=offer.bytes + few.bytes,
            other_seconds=few.other_seconds,
            second_copy=SecondCopy(few.format, most),
            remark=f"{calls} a second copy, as {few.format.name}",
        )

    def _single_calls(self, format: Format) -> float:
        calls = SINGLE_CALLS[self.demand.varies]
        return calls and calls * self._seconds(format, 1)

    def _seconds(self, format: Format, tokens: int) -> float:
        densities = _RECTIFIED_DENSITIES if self.demand.rectified and format.layout == "rows" else (1.0,)
        predict = partial(predict_seconds, format, self.pattern, tokens, self.cpu, self.value_bytes)
        return fmean(predict(density, self.demand.cached) for density in densities)
