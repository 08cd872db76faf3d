"""The operators that can run on a batch's real tokens alone, and the ways in which their results are read."""

from dataclasses import dataclass, field
from typing import Literal

from tvm import relax

from sparsec.ops import Layer
from sparsec.passes.graph import Graph, Var
from sparsec.passes.tokenwise import Tokens

ASK = "skip_padding=True (--skip-padding)"


class Obstacle(Exception):
    """Why padding must be computed, as a clause."""


@dataclass(frozen=True, eq=False)
class Exit:
    """A result that leaves the region, and what tells which of its tokens are needed.

    "picked": `reader` gathers some. "nonzero" and "zero": those where `flags` is so, the others being `filler`.
    "shown": it is an output, for those that the mask does not hide.
    """

    var: Var
    kind: Literal["picked", "nonzero", "zero", "shown"]
    reader: Var | None = None  # None for all its readers
    flags: relax.Expr | None = None  # it broadcasts to `flagged`, whose token axis is `axis`
    flagged: relax.Expr | None = None
    axis: int = 0
    filler: float = 0.0


@dataclass
class Region:
    tokens: Tokens
    axes: dict[Var, int] = field(default_factory=dict)  # the token axis of each member
    masks: dict[relax.Expr, None] = field(default_factory=dict)
    exits: list[Exit] = field(default_factory=list)
    later: set[Var] = field(default_factory=set)  # the members, and all that must wait for one


def follows_input(graph: Graph, tensor: relax.Expr) -> bool:
    """Whether it depends on the values of an input, and not only on sizes, with no layer in between."""
    inputs, seen, pending = set(graph.inputs()), set(), [tensor]
    while pending:
        if (var := pending.pop()) in inputs:
            return True
        if var not in seen and (value := graph.value(var)) is not None and not graph.spec(var, Layer):
            seen.add(var)
            pending.extend(relax.analysis.free_vars(value))
    return False
