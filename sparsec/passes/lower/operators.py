"""Turn our own operators into calls of kernels: a layer by the method that won it, others by the target's rules."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from tvm import relax

from sparsec import progress
from sparsec.ops import Layer
from sparsec.ops.panels import InPanels
from sparsec.options import Options
from sparsec.passes.graph import Graph, Var, block_pass

if TYPE_CHECKING:
    from sparsec.targets.target import Target

Made = TypeVar("Made")


@dataclass(frozen=True)
class Lowering:
    """One block, lowered from first to last."""

    graph: Graph
    options: Options
    shared: dict[Hashable, Any] = field(default_factory=dict)  # what an operator leaves for later ones

    def once(self, key: Hashable, make: Callable[[], Made]) -> Made:
        """For a conversion that several operators need."""
        if key not in self.shared:
            self.shared[key] = make()
        return self.shared[key]


Rule: TypeAlias = Callable[[Lowering, Var], None]  # it leaves alone an operator that is not its kind


@block_pass
def lower_operators(graph: Graph, options: Options, target: "Target") -> None:
    lowering, variables = Lowering(graph, options), list(graph)
    for done, var in enumerate(variables):
        if layer := layer_at(graph, var):
            progress.report("packing weights", done, len(variables))
            assert layer.method
            layer.method.lower(lowering, var, layer, layer.format)
        else:
            for rule in target.rules:
                rule(lowering, var)


def layer_at(graph: Graph, var: relax.Expr) -> Layer | None:
    """In whichever layout."""
    wrapper = graph.spec(var, InPanels)
    return wrapper.inner if wrapper and isinstance(wrapper.inner, Layer) else graph.spec(var, Layer)
