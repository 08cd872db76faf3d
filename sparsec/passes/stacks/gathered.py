"""A matrix that is gathered for each row: sort the rows by their matrix, so that each is read once and never copied."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
from tvm import relax
from tvm.relax import op

from sparsec import ir
from sparsec.ir import Size
from sparsec.ops.weights import ROUTED, StoredWeight
from sparsec.passes.graph import Graph, Var
from sparsec.passes.products import Choice, Product, choice_of
from sparsec.passes.shapes import same_shape, simplified, unviewed
from sparsec.passes.stacks.cut import Cut
from sparsec.passes.tokenwise import Tokens, shape_of


class GatheredCut(Cut):
    def __init__(self, graph: Graph, order: Sequence[Var], products: Mapping[Var, Product]) -> None:
        super().__init__(graph, order, products)
        assert self.product.choice
        self._choice, self._leading = self.product.choice, shape_of(self.first)[:-2]
        self._rows = simplified(math.prod(self._leading))
        self._sizes: Sequence[Size] = ()
        self._chosen: Sequence[Var] = ()  # each expert's rows
        self._parts: dict[tuple[relax.Expr, int, int], relax.Expr] = {}

    def run(self) -> Iterable[Var]:
        cut, experts = Tokens(1, self._rows), range(self.count)
        members = self.longest(self.reachable(cut))
        self.place = list(members)[-1] if members else self.first
        order = self._sort()
        if members:
            results = [self.compute(members, cut, expert) for expert in experts]
        else:
            x = self._by_row(self.product.operand, shape_of(self.product.operand)[-2:])
            results = [self.multiply(self.product, self.part_of(x, 0, expert), expert) for expert in experts]
        each = math.prod(shape_of(self.place)[-2:])
        joined = self.emit(op.concat([self.reshape(y, [n, each]) for y, n in zip(results, self._sizes, strict=True)]))
        unsorted = self.emit(op.take(joined, self.emit(op.argsort(order, dtype="int64")), 0))
        self.graph.replace(self.place, op.reshape(unsorted, shape_of(self.place)))
        return members or [self.first]

    def joins(self, product: Product) -> bool:
        return self._is_own(product.choice) and same_shape(shape_of(product.operand)[:-2], [self._rows])

    def size_of(self, expert: int) -> Size:
        return self._sizes[expert]

    def weight_of(self, product: Product, expert: int) -> StoredWeight:
        usual = math.ceil(self._rows / self.count) if isinstance(self._rows, int) else None
        return replace(super().weight_of(product, expert), notes=(ROUTED,), usual_tokens=usual)

    def part_of(self, tensor: relax.Expr, axis: int, expert: int) -> relax.Expr:
        shape = [self._sizes[expert] if at == axis else size for at, size in enumerate(shape_of(tensor))]
        source = unviewed(self.graph, tensor)
        if axis or not same_shape(shape_of(source)[:1], [self._rows]):
            source = tensor
        choice = None if axis else choice_of(self.graph, source)
        if choice and self._is_own(choice) and (values := ir.array_of(choice.table)) is not None:
            return ir.constant(values[expert].reshape(1, *shape[1:]))  # such as a bias
        if (key := (source, axis, expert)) not in self._parts:
            self._parts[key] = self.emit(op.take(source, self._chosen[expert], axis))
        return self.reshape(self._parts[key], shape)

    def _is_own(self, choice: Choice | None) -> bool:
        """Whether it picks the same experts for the rows."""
        if not choice or shape_of(choice.table)[0] != self.count or not same_shape(choice.shape, [self._rows]):
            return False
        return unviewed(self.graph, choice.indices).same_as(unviewed(self.graph, self._choice.indices))

    def _sort(self) -> Var:
        """The rows in the order of their experts."""
        numbers = np.arange(self.count)
        checked = self.emit(op.take(ir.constant(numbers), self._choice.indices, 0), self.product.weight.name)
        experts = self._by_row(self.reshape(checked, self._choice.shape), [])
        order = self.emit(op.argsort(experts, dtype="int64"))
        matches = self.emit(op.equal(experts, ir.constant(numbers[:, None])))
        counts = self.emit(op.sum(self.emit(op.astype(matches, "int64")), 1))
        starts = self.emit(op.cumsum(counts, 0, exclusive=True))
        found = self.graph.measure_each(self.emit(op.concat([counts, starts])), self.place)
        self._sizes = found[: self.count]
        spans = zip(found[self.count :], self._sizes, strict=True)
        self._chosen = [self.emit(op.strided_slice(order, [0], [at], [at + n], assume_inbound=True)) for at, n in spans]
        return order

    def _by_row(self, tensor: relax.Expr, rest: Sequence[Size]) -> relax.Expr:
        """From leading axes that broadcast to the product's."""
        if not same_shape(shape_of(tensor), whole := [*self._leading, *rest]):
            tensor = self.emit(op.broadcast_to(tensor, whole))
        return self.reshape(tensor, [self._rows, *rest])
