"""What the methods for a linear layer on a CPU share."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from sparsec.costs.cost_model import Work, priced
from sparsec.hardware import Cpu
from sparsec.methods.method import Method
from sparsec.offers import Offer
from sparsec.passes.select.site import Site
from sparsec.schedules.cpu.encodings.encoded import encoded


@dataclass(frozen=True)
class CountedMethod(Method):
    """It bids with each format of a list. A time is the counts of work, each times one of the target's prices."""

    cpu: Cpu

    @abstractmethod
    def work(self, site: Site, format: Any, tokens: int, density: float = 1.0) -> Work:
        """In vectors and cache lines. The density is the share of the inputs that are not zero."""

    def densities(self, site: Site) -> Sequence[float]:
        """Those that are planned for, where zeros in the input save time."""
        return (1.0,)

    def takes(self, site: Site) -> bool:
        return site.is_linear

    def seconds(self, site: Site, format: Any, tokens: int) -> float:
        works = (self.work(site, format, max(tokens, 1), density) for density in self.densities(site))
        return fmean(priced(work, site.prices, site.cached) for work in works)

    def candidates(self, site: Site) -> Sequence[Any]:
        return self.formats(site.threads)

    def in_reserve(self, site: Site, format: Any) -> bool:
        """Whether it must be asked for."""
        return False

    def offers(self, site: Site) -> Iterable[Offer]:
        return [self.offer(site, format) for format in self.candidates(site)]

    def offer(self, site: Site, format: Any) -> Offer:
        reserve = self.in_reserve(site, format)
        if refusal := format.refusal(site.pattern):
            return Offer(self, format, refusal=refusal, reserve=reserve)
        seconds, size = self.seconds(site, format, site.tokens), self.bytes(site, format)
        others = site.single_calls and site.single_calls * self.seconds(site, format, 1)
        return Offer(self, format, seconds, size, other_seconds=others, reserve=reserve)

    def bytes(self, site: Site, format: Any) -> int:
        return encoded(format, site.layer.stored).bytes(site.pattern)
