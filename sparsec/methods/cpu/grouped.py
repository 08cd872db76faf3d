"""Layers whose weight has a scale for each group of inputs. Its levels stay narrow, with zeros or without."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from sparsec.costs.cost_model import Work
from sparsec.formats.few_tokens.grouped import Grouped, GroupedDense
from sparsec.formats.few_tokens.windows import SLAB, STEP_BYTES, GroupedWindows
from sparsec.methods.cpu.encoded import methods_in
from sparsec.methods.cpu.few_tokens import RowMethod, edges
from sparsec.methods.cpu.panels import PanelProduct
from sparsec.offers import Offer
from sparsec.passes.select.site import Site
from sparsec.schedules.cpu.encodings.grouped import GroupedLevels
from sparsec.schedules.cpu.few_tokens.expanded import Reader
from sparsec.schedules.cpu.few_tokens.grouped.dense import GroupedColumn
from sparsec.schedules.cpu.few_tokens.layer import TOKEN_BLOCK
from sparsec.schedules.cpu.few_tokens.paths import grouped_path, is_widened
from sparsec.schedules.cpu.integer.dot import dot_for
from sparsec.sparsity.quantised import QuantisedMatrix

_DIGITS = {8: 1, 16: 2, 32: 3}  # by precision
_MOST_BYTES = 0.72  # of dense. With one token, a byte of a sparse format measured up to 1.35 times as slow
_AS_FAST = 1.15  # times dense, in one kind of call. That is within the error of a prediction

# In fp32 vector multiply-adds, as measured on Zen 2, since only those have a fitted price.
_DOT = {"pmadd": 2.4, "vnni": 1.2, "sdot": 1.2}  # a vector of nibbles by one of bytes
_SLOW_DOT = 8.0
_UNPACKING = 0.8  # of that vector, for a token that shares it with no other
_STEP, _STEP_DIGIT = 3.5, 2.8  # of the window format, with vectors of eight lanes
_SCALING = 3.0  # a vector of one span's sums


@dataclass(frozen=True)
class GroupedRows(RowMethod):
    path = staticmethod(grouped_path)
    hosts: tuple[PanelProduct, ...] = ()

    def takes(self, site: Site) -> bool:
        return site.is_linear and isinstance(site.layer.weight, QuantisedMatrix)

    def candidates(self, site: Site) -> list[Grouped]:
        weight, coding = _levels_of(site)
        dense = GroupedDense(coding=coding, slab=self.cpu.lanes, threads=site.threads)
        return [dense, GroupedWindows.fitted(weight, coding, site.threads)]

    def offers(self, site: Site) -> list[Offer]:
        """On panels a level takes a whole byte, so such a pair must be named."""
        methods = methods_in(_levels_of(site)[1], self.hosts) if site.asked != "auto" else ()
        named = (offer for method in methods for offer in method.offers(site) if site.names(offer.format))
        return [*super().offers(site), *(replace(offer, reserve=True) for offer in named)]

    def reader(self, format: Any) -> Reader:
        return partial(GroupedColumn, format)

    def in_reserve(self, site: Site, format: Grouped) -> bool:
        return False

    def densities(self, site: Site) -> Sequence[float]:
        return (1.0,)

    def offer(self, site: Site, format: Grouped) -> Offer:
        bits = 8 * format.coding.digits
        return replace(super().offer(site, format), remark=f"inputs are rounded to {bits} bits" if bits < 24 else None)

    def work(self, site: Site, format: Grouped, tokens: int, density: float = 1.0) -> Work:
        pattern, coding, lanes = site.pattern, format.coding, self.cpu.lanes
        blocks, values, digits = math.ceil(tokens / TOKEN_BLOCK), format.values(pattern), tokens * coding.digits
        counts = edges(pattern, tokens) | {"streamed_byte": blocks * format.bytes(pattern)}
        if is_widened(format, tokens):
            return counts | {"staged_vector": 2 * blocks * values / lanes, "staged_multiply": tokens * values / lanes}
        alone = tokens if tokens < 4 or coding.digits > 2 else tokens / 4
        if not format.is_dense:
            products = values / STEP_BYTES * (alone * _STEP + digits * _STEP_DIGIT) * SLAB / 2 / min(lanes, 8)
        else:
            each = digits * _DOT.get(dot_for(self.cpu).name, _SLOW_DOT) + alone * _UNPACKING
            products = values * coding.level_bits / 16 / lanes * each
        return counts | {"staged_multiply": products + digits * format.cells(pattern) / lanes * _SCALING}


def _levels_of(site: Site) -> tuple[QuantisedMatrix, GroupedLevels]:
    weight = site.layer.weight
    assert isinstance(weight, QuantisedMatrix)
    return weight, GroupedLevels.of(weight, 1 if weight.rounds_inputs else _DIGITS[site.options.precision])


def no_worse_than_dense(offers: list[Offer]) -> list[Offer]:
    """Whoever quantised a model wants it small. So what is larger or slower than its dense form must be asked for."""
    if not (own := [offer for offer in offers if isinstance(offer.method, GroupedRows)]):
        return offers
    dense = next(offer for offer in own if offer.is_dense)
    smallest = min(offer.bytes for offer in own if not offer.refusal)

    def is_worse(offer: Offer) -> bool:
        """fp32 values must also be smaller than any format that keeps the levels."""
        largest = dense.bytes if offer is dense else _MOST_BYTES * dense.bytes
        largest = largest if offer in own else min(largest, smallest)
        slower = offer.seconds > _AS_FAST * dense.seconds or offer.other_seconds > _AS_FAST * dense.other_seconds
        return offer.bytes > largest or slower

    return [replace(offer, reserve=is_worse(offer) or (offer.reserve and offer not in own)) for offer in offers]
