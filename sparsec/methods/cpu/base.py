"""What the methods for a linear layer on a CPU share."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from sparsec.costs.cost_model import Work, priced
from sparsec.hardware import Cpu
from sparsec.methods.method import ListedMethod
from sparsec.passes.select.site import Site


@dataclass(frozen=True)
class CountedMethod(ListedMethod):
    """Its time is its counts of work, each times one of the target's fitted prices."""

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
