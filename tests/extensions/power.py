"""A toy step: a whole power."""

import math
from dataclasses import dataclass, replace

from sparsec.epilogues import Step
from sparsec.epilogues.functions import once
from sparsec.passes.fuse.steps.match import Match, scalar_of


@dataclass(frozen=True, eq=False)
class Power(Step):
    exponent: int

    name = "power"

    def apply(self, value, constants, operands):
        return once(value, lambda x: math.prod([x] * (self.exponent - 1), start=x))

    def evaluate(self, values, *operands):
        return values**self.exponent


def match_power(site, user):
    if site.graph.operator(user) == "power":
        base, exponent = site.graph.arguments(user)
        if base.same_as(site.value) and (whole := scalar_of(exponent)) in range(2, 9):
            yield Match((Power(int(whole)),), user, frozenset([user]))


def with_power(target):
    return replace(target, matchers=(*target.matchers, match_power))
