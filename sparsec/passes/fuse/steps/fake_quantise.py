"""Rounding to a fixed 8-bit grid."""

from collections.abc import Iterator

from sparsec.epilogues.requantise import Requantise
from sparsec.ir import shape_of
from sparsec.ops.quantised import FakeQuantise
from sparsec.passes.fuse.steps.match import Match, Site
from sparsec.passes.graph import Var


def match_rounding(site: Site, user: Var) -> Iterator[Match]:
    rounding = site.graph.spec(user, FakeQuantise)
    if rounding and rounding.grid and isinstance(features := shape_of(site.value)[site.axis], int):
        yield Match((Requantise(rounding.grid.scale, rounding.grid.zero_point, features),), user, frozenset([user]))
