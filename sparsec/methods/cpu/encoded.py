"""A format's method in another number type than fp32. Any pair that has formats competes, at the precision it needs."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sparsec.costs.cost_model import Work, priced
from sparsec.costs.panels import panel_work
from sparsec.formats.format import Format
from sparsec.methods.cpu.panels import Feed, PanelMethod, PanelProduct
from sparsec.offers import Offer
from sparsec.ops.quantised import IntegerLinear
from sparsec.passes.select.site import Site
from sparsec.schedules.cpu.encodings.encoded import Encoded
from sparsec.schedules.cpu.encodings.encoding import Encoding
from sparsec.schedules.cpu.products import unit_of
from sparsec.sparsity.matrix import Matrix
from sparsec.sparsity.pattern import Pattern

MOST_LOSS = 0.05  # of a layer's result in 8 bits, as a relative RMS error

_OUTLIER, _WORTH_THE_RISK = 2.5, 1.65  # a loudness, and a speed-up
_WORTH_BEING_COARSE = 1.2  # a speed-up. bf16 moves a pruned BERT three times as far as q15 does
_SAMPLED_ROWS, _SAMPLED_TOKENS = 48, 16


def methods_in(encoding: Encoding, hosts: Iterable[PanelProduct]) -> tuple["EncodedPanels", ...]:
    return tuple(EncodedPanels(host.cpu, host, encoding) for host in hosts)


@dataclass(frozen=True)
class EncodedPanels(PanelMethod):
    host: PanelProduct
    encoding: Encoding

    @property
    def bits(self) -> int:
        return self.encoding.bits

    @property
    def multiply(self) -> Any:
        return self.host.multiply

    @property
    def rounds_input(self) -> bool:  # type: ignore[override]
        return self.encoding.exact

    def takes(self, site: Site) -> bool:
        if isinstance(site.layer, IntegerLinear):
            return self.encoding.exact
        return site.is_linear and not self.encoding.exact and self.encoding.bits >= site.options.precision

    def formats_for(self, pattern: Pattern, loudness: np.ndarray | None = None) -> list[Encoded]:
        encoding = self.encoding.fitted(pattern.live_density)
        balance = loudness if encoding.scales_tiles and encoding.converts else None
        return [Encoded(format, encoding, balance) for format in self.host.formats_in(encoding, pattern)]

    def offers(self, site: Site) -> Iterator[Offer]:
        if refusal := self.host.refusal_in(self.encoding):
            pairs = (Encoded(format, self.encoding) for format in self.host.formats(site.threads))
            yield from (Offer(self, pair, refusal=refusal, reserve=True) for pair in pairs if site.names(pair))
        for format in self.formats_for(site.pattern, site.loudness):
            offer = self.offer(site, format)
            yield offer if offer.refusal or self.encoding.exact else replace(offer, refusal=_too_lossy(site, format))

    def work(self, site: Site, format: Encoded, tokens: int, density: float = 1.0) -> Work:
        return self._work(format, site.layer.weight, site.pattern, tokens)

    def product_seconds(self, site: Site, format: Encoded, weight: Matrix, pattern: Pattern, tokens: int) -> float:
        """For a weight other than the site's, such as a convolution's in the order of its unfolded image."""
        return priced(self._work(format, weight, pattern, max(tokens, 1)), site.prices, cached=True)

    def in_reserve(self, site: Site, format: Encoded) -> bool:
        return not self.encoding.exact and self.host.in_reserve(site, format.format)

    def variants(self, format: Encoded) -> list[Encoded]:
        """Where a tile has a scale, a longer one would be less accurate."""
        longest = format.group if format.encoding.scales_tiles else np.inf
        others: Any = () if format.encoding.tile else self.host.variants(format.format)
        return [replace(format, format=other) for other in others if other.tile <= longest]

    def feed(self, layer: Any, format: Any) -> Feed | None:
        factors = None if format.loudness is None else (1 / format.loudness).astype(np.float32).tobytes()
        return format.conversion and Feed(format.conversion, layer.rounding if self.encoding.exact else None, factors)

    def _work(self, format: Encoded, weight: Matrix, pattern: Pattern, tokens: int) -> Work:
        inner: Format = format.format
        size, unit = format.bytes(pattern), unit_of(inner, format.encoding, self.cpu)

        def walk(vectors: int) -> Any:
            return self.host.walk_of(inner, weight, pattern, vectors)

        return panel_work(walk, pattern, size, tokens, self.cpu, format.encoding, unit)


def weigh_precision(site: Site, offers: list[Offer]) -> list[Offer]:
    """Where a faster type was refused, the winner says so."""
    offers = _preferring_the_finer(_minding_outliers(site, offers))
    usual = [offer for offer in offers if not offer.reserve]
    refused = min((offer for offer in usual if offer.refusal), key=lambda offer: offer.cost, default=None)
    if refused is None or any(not offer.refusal and offer.cost <= refused.cost for offer in usual):
        return offers
    remark = f"not {refused.format.name}, as {refused.refusal}"
    return [replace(offer, remark="; ".join(filter(None, (remark, offer.remark)))) for offer in offers]


def _preferring_the_finer(offers: list[Offer]) -> list[Offer]:
    def is_coarse(offer: Offer) -> bool:
        return isinstance(offer.method, EncodedPanels) and offer.method.encoding.coarse

    finer = min((o.cost for o in offers if not (is_coarse(o) or o.refusal or o.reserve)), default=np.inf)
    return [replace(o, reserve=True) if is_coarse(o) and o.cost * _WORTH_BEING_COARSE > finer else o for o in offers]


def _minding_outliers(site: Site, offers: list[Offer]) -> list[Offer]:
    """A transformer is most sensitive where a norm makes a few features loud, so 8 bits must gain much there."""
    if site.options.precision > 8 or site.loudness is None or site.loudness.max() < _OUTLIER:
        return offers
    wider = min(offer.cost for offer in offers if offer.method.bits > 8 and not offer.refusal)

    def refused(offer: Offer) -> bool:
        optional = offer.method.bits == 8 and not offer.method.rounds_input and not site.names(offer.format)
        return optional and not offer.refusal and offer.cost * _WORTH_THE_RISK > wider

    why = "its input has outliers, and 8 bits would gain too little to risk them"
    return [replace(offer, refusal=why) if refused(offer) else offer for offer in offers]


def _too_lossy(site: Site, format: Encoded) -> str | None:
    if not site.layer.weight.is_finite:
        return "it has weights that are not finite"
    if format.encoding.bits < 16 and (loss := _loss(site.layer.weight.sample(_SAMPLED_ROWS), format)) > MOST_LOSS:
        return f"{format.encoding.bits} bits would change its result by {loss:.0%}"
    return None


def _loss(weight: Matrix, format: Encoded) -> float:
    """The error of some rows on made-up inputs, over what the ordinary inputs contribute to each.

    A norm's large gains mark the inputs that are loud before it too, so those are taken to be loud twice over.
    """
    encoding, values = format.encoding, weight.dense()
    plain = np.random.default_rng(0).standard_normal((_SAMPLED_TOKENS, weight.shape[1]), np.float32)
    loudness = 1.0 if format.loudness is None else format.loudness
    stored, table = encoding.encode(format.balanced(weight), format.group)
    with np.errstate(all="ignore"):
        got = encoding.rounded(plain * loudness, format.group) @ encoding.decode(stored.dense(), table, format.group).T
        errors = np.square(got - plain * loudness**2 @ values.T, dtype=float).mean(axis=0)
        sizes = np.square(np.minimum(abs(values), _ordinary(values)), dtype=float).sum(axis=1)
    return float(np.sqrt(np.mean(errors[sizes > 0] / sizes[sizes > 0]))) if sizes.any() else 0.0


def _ordinary(values: np.ndarray) -> np.ndarray:
    """For each row, the size beyond which a weight is an outlier, whose input may well be a quiet one."""
    sizes = abs(values)
    logarithms = np.log(sizes, where=sizes > 0, out=np.zeros_like(sizes))
    return 10 * np.exp(logarithms.sum(axis=1, keepdims=True) / np.maximum((sizes > 0).sum(axis=1, keepdims=True), 1))
