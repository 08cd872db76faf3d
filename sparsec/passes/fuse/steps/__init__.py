"""Recognise epilogue steps in plain Relax, whether the file had one operator or its decomposed form."""

from collections.abc import Iterator, Sequence

from tvm import relax

from sparsec.ops import Chain
from sparsec.passes.fuse.steps.activations import match_activation
from sparsec.passes.fuse.steps.arithmetic import match_arithmetic
from sparsec.passes.fuse.steps.fake_quantise import match_rounding
from sparsec.passes.fuse.steps.match import Match, Matcher, Site
from sparsec.passes.fuse.steps.norms import find_norms
from sparsec.passes.graph import Graph

MATCHERS: tuple[Matcher, ...] = (match_arithmetic, match_rounding)


class StepMatcher:
    def __init__(self, graph: Graph, matchers: Sequence[Matcher] = MATCHERS) -> None:
        self._graph, self._matchers = graph, matchers
        self._norms = find_norms(graph)

    def matches(self, value: relax.Expr, axis: int) -> Iterator[Match]:
        """The steps that read this value, whose features lie along `axis`. Those that cover more come first."""
        graph, site = self._graph, Site(self._graph, value, axis)
        norms = self._norms.get(value, ()) if site.is_last_axis else ()
        # A norm whose result is now one of our operators has been taken since it was found.
        found = [*(norm for norm in norms if not graph.spec(norm.result, object)), *match_activation(site)]
        for user in graph.users(value):
            found += [match for matcher in self._matchers for match in matcher(site, user)]
            chain = graph.spec(user, Chain)
            if chain and graph.arguments(user)[0].same_as(value):
                if site.is_last_axis or not any(step.constants for step in chain.epilogue):
                    found.append(Match(chain.epilogue, user, frozenset([user]), tuple(graph.arguments(user)[1:])))
        for match in found:
            intact = all(graph.value(var) is not None for var in match.covered)
            if intact and all(graph.is_read_only_by(var, match.covered) for var in match.covered - {match.result}):
                yield match
