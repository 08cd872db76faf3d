"""One product that applies every matrix. A gated sum of its results is spelt out too, so that it can be routed."""

import functools
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from tvm import relax
from tvm.relax import op

from sparsec import ir
from sparsec.ir import Size
from sparsec.passes.gates import rows_and_gate
from sparsec.passes.graph import Graph, Var
from sparsec.passes.products import Product
from sparsec.passes.shapes import features_of, same_shape, same_size
from sparsec.passes.stacks.cut import Cut, Members, unviewed
from sparsec.passes.tokenwise import Tokens, axes_of, shape_of
from sparsec.sparsity.matrix import Matrix

_SPARSE = 0.5  # below this share of zeros one batched product is faster, unless its experts can be routed


class BatchedCut(Cut):
    def __init__(self, graph: Graph, order: Sequence[Var], products: Mapping[Var, Product]) -> None:
        super().__init__(graph, order, products)
        self._cut = Tokens(1, self.count)
        self._parts: dict[tuple[relax.Expr, int, int], relax.Expr] = {}

    def run(self) -> Iterable[Var]:
        reachable = self.reachable(self._cut)
        for terms, axis in reachable.items():
            total = self.graph.only_user(terms)
            is_gated_sum = self.graph.operator(total) == "sum" and axes_of(self.graph, total) == [axis]
            if is_gated_sum and (members := self.up_to(terms, reachable)):
                self.place = total
                added = functools.reduce(lambda a, b: self.emit(op.add(a, b)), self._results(members))
                self.graph.replace(total, op.reshape(added, shape_of(total)))
                return members
        members = self.longest(reachable)
        if any(_is_sparse(self.products[var]) for var in members if var in self.products):
            self.place = list(members)[-1]
            self.graph.replace(self.place, op.concat(self._results(members), 0))
        elif not members and _is_sparse(self.product):
            self._cut_alone()
        return members or [self.first]

    def joins(self, product: Product) -> bool:
        return not product.choice and product.shape[:-2] == (self.count,) and product.operand.ty.ndim >= 2

    def size_of(self, expert: int) -> Size:
        return 1

    def part_of(self, tensor: relax.Expr, axis: int, expert: int) -> relax.Expr:
        if (values := ir.array_of(tensor)) is not None:
            return ir.constant(values.take([expert], axis))
        whole, origin = shape_of(tensor), unviewed(self.graph, tensor)
        shape = [1 if at == axis else size for at, size in enumerate(whole)]
        if axis == 0 and same_size(features_of(origin) or 0, whole[-1]) and (pair := rows_and_gate(self.graph, origin)):
            if same_shape(shape_of(pair[0]), shape_of(origin)):  # gated copies of the tokens, which need not be made
                factors = (self.reshape(x, [*whole[:-1], shape_of(x)[-1]]) for x in pair)
                return self.emit(op.multiply(*(self.part_of(x, axis, expert) for x in factors)))
        if self.graph.operator(origin) == "broadcast_to" and same_shape(shape_of(origin), whole):
            source = self.graph.arguments(origin)[0]
            if same_shape(([1] * len(shape) + shape_of(source))[-len(shape) :], shape):
                return self.reshape(source, shape)
        if (key := (tensor, axis, expert)) not in self._parts:
            self._parts[key] = self.emit(op.take(tensor, ir.constant(np.array([expert])), axis))
        return self._parts[key]

    def _results(self, members: Members) -> list[relax.Expr]:
        return [self.compute(members, self._cut, expert) for expert in range(self.count)]

    def _cut_alone(self) -> None:
        """A product with more axes, of which one runs through the stack."""
        x, whole, stack = self.product.operand, shape_of(self.first), self.product.shape
        if self.count not in stack[:-2] or x.ty.ndim < 2:
            return
        at = stack.index(self.count) - len(stack)
        shape, results = [1 if axis == at else size for axis, size in enumerate(whole, -len(whole))], []
        for expert in range(self.count):
            is_shared = -at > x.ty.ndim or same_shape([shape_of(x)[at]], [1])
            part = x if is_shared else self.part_of(x, x.ty.ndim + at, expert)
            results.append(self.reshape(self.multiply(self.product, part, expert), shape))
        self.graph.replace(self.first, op.concat(results, len(whole) + at))


def _is_sparse(product: Product) -> bool:
    values = product.weight.values
    assert not isinstance(values, Matrix)
    held = np.count_nonzero(values) if isinstance(values, np.ndarray) else values.count_nonzero()
    return bool(held <= (1 - _SPARSE) * np.prod(product.shape))
