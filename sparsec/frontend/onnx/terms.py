"""Python's operators on values, for the operators that are long formulas."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from sparsec.frontend.onnx.graph import Graph
from sparsec.frontend.onnx.values import Value, symbolic
from sparsec.ir import Size


def _forwards(name: str) -> Callable[["Term", Any], "Term"]:
    return lambda term, other: term.apply(name, other)


def _backwards(name: str) -> Callable[["Term", Any], "Term"]:
    return lambda term, other: Term(term.graph, other).apply(name, term)


@dataclass(frozen=True, eq=False)
class Term:
    """The other operand is a Term, a value or a Python number. What is constant is folded, as in `Graph.apply`."""

    graph: Graph
    value: Value

    __add__, __radd__ = _forwards("add"), _backwards("add")
    __sub__, __rsub__ = _forwards("subtract"), _backwards("subtract")
    __mul__, __rmul__ = _forwards("multiply"), _backwards("multiply")
    __truediv__, __rtruediv__ = _forwards("divide"), _backwards("divide")
    __lt__, __le__ = _forwards("less"), _forwards("less_equal")
    __gt__, __ge__ = _forwards("greater"), _forwards("greater_equal")
    __and__, __or__ = _forwards("logical_and"), _forwards("logical_or")

    @staticmethod
    def of_size(graph: Graph, size: Size, dtype: str = "float32") -> "Term":
        return Term(graph, symbolic([size], (), dtype))

    def apply(self, name: str, *others: Any) -> "Term":
        operands = (other.value if isinstance(other, Term) else other for other in others)
        return Term(self.graph, self.graph.apply(name, self.value, *operands))

    def choose(self, then: Any, otherwise: Any) -> "Term":
        return self.apply("where", then, otherwise)

    def clip(self, low: Any, high: Any) -> "Term":
        return self.apply("maximum", low).apply("minimum", high)

    def cast(self, dtype: str) -> "Term":
        return Term(self.graph, self.graph.cast(self.value, dtype))

    def reshape(self, shape: Sequence[Size]) -> "Term":
        return Term(self.graph, self.graph.reshape(self.value, shape))

    @property
    def shape(self) -> list[Size]:
        return self.graph.shape(self.value)
