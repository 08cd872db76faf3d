"""Do a stack's product once for each of its matrices, with all that lies between it and the same experts' next."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
from tvm import relax
from tvm.relax import op

from sparsec import ir
from sparsec.ir import Size
from sparsec.ops.weights import StoredWeight
from sparsec.passes.graph import Graph, Var
from sparsec.passes.products import Product
from sparsec.passes.shapes import is_view, reshaped, same_size, unviewed
from sparsec.passes.slices import sliced_axis
from sparsec.passes.tokenwise import Tokens, argument_axes, rebuilt, shape_of, tensors_of
from sparsec.sparsity.matrix import Matrix

Members = dict[Var, int]  # in order, each with the axis along which it is cut


class Cut(ABC):
    """Of the first of the products, and the others of its mixture."""

    def __init__(self, graph: Graph, order: Sequence[Var], products: Mapping[Var, Product]) -> None:
        self.graph, self.order, self.products = graph, order, products
        self.first, self.product = next(iter(products.items()))
        self.count = math.prod(self.product.shape[:-2])
        self.place = self.first  # new operators go before it

    @abstractmethod
    def run(self) -> Iterable[Var]:
        """Returns the products that it has dealt with, among other variables."""

    @abstractmethod
    def joins(self, product: Product) -> bool:
        """Whether it belongs to the first one's mixture."""

    @abstractmethod
    def part_of(self, tensor: relax.Expr, axis: int, expert: int) -> relax.Expr: ...

    @abstractmethod
    def size_of(self, expert: int) -> Size: ...

    def weight_of(self, product: Product, expert: int) -> StoredWeight:
        values = product.weight.values
        assert not isinstance(values, Matrix)
        own = values[np.unravel_index(expert, product.shape[:-2])]
        return replace(product.weight, values=own.T, name=f"{product.weight.name}/expert{expert}")

    def emit(self, value: relax.Expr, name: str = "value") -> Var:
        return self.graph.emit(value, self.place, name)

    def reshape(self, tensor: relax.Expr, shape: Sequence[Size]) -> relax.Expr:
        """A run of views would hide from later passes that the last axis is kept."""
        return reshaped(self.graph, unviewed(self.graph, tensor), shape, self.place)

    def reachable(self, cut: Tokens) -> Members:
        """The mixture's products, and what follows from them without mixing the parts."""
        members: Members = {}
        readers: set[Var] = set()
        for var in self.order:
            if product := self.products.get(var):
                shape = shape_of(var)
                fits = len(shape) == 3 and cut.is_merged(shape, 0) and members.get(product.operand, 0) == 0
                axis = 0 if fits and self.joins(product) else None
            else:
                axes = range(len(shape_of(var))) if var in readers else ()
                axis = next((axis for axis in axes if self._follows(var, axis, members, cut)), None)
            if axis is not None:
                members[var] = axis
                readers.update(self.graph.users(var))
        return members

    def up_to(self, last: Var, members: Members) -> Members:
        """Those that the last needs, if they include the first product and nothing else reads them."""
        needed = {last}
        for var in list(members)[::-1]:
            needed.update(self._operands(var) if var in needed else ())
        chosen = {var: axis for var, axis in members.items() if var in needed}
        private = all(self.graph.is_read_only_by(var, chosen) for var in chosen if not var.same_as(last))
        return chosen if private and self.first in chosen else {}

    def longest(self, members: Members) -> Members:
        """The most of them that end with a product."""
        return next(filter(None, (self.up_to(var, members) for var in list(members)[::-1] if var in self.products)), {})

    def compute(self, members: Members, cut: Tokens, expert: int) -> relax.Expr:
        """The last member's part."""
        parts: dict[relax.Expr, relax.Expr] = {}

        def part(tensor: relax.Expr, axis: int | None, rank: int) -> relax.Expr:
            if tensor in parts or axis is None:
                return parts.get(tensor, tensor)
            at = axis - max(rank - tensor.ty.ndim, 0)
            return tensor if at < 0 or same_size(shape_of(tensor)[at], 1) else self.part_of(tensor, at, expert)

        for var, axis in members.items():
            shape = [self.size_of(expert) if at == axis else size for at, size in enumerate(shape_of(var))]
            if product := self.products.get(var):
                parts[var] = self.reshape(self.multiply(product, part(product.operand, 0, 3), expert), shape)
                continue
            if (piece := sliced_axis(self.graph, var)) and piece.source in parts:  # one of a split's too
                whole, end = parts[piece.source], piece.start + shape[piece.axis]
                parts[var] = self.emit(op.strided_slice(whole, [piece.axis], [piece.start], [end], [1]))
                continue
            views = is_view(self.graph, var)
            pairs = zip(self._operands(var), argument_axes(self.graph, var, axis, cut) or (), strict=True)
            tensors = [part(tensor, own, 0 if views else len(shape)) for tensor, own in pairs]
            if views or _moves_nothing(self.graph, var, shape):
                parts[var] = self.reshape(tensors[0], shape)
            else:
                parts[var] = self.emit(rebuilt(self.graph, var, tensors, shape), var.name)
        return parts[list(members)[-1]]

    def multiply(self, product: Product, x: relax.Expr, expert: int) -> relax.Expr:
        """The result has the right elements in the right order, but perhaps fewer axes."""
        (outputs, inputs), shape = product.shape[-2:], shape_of(x)
        turns = product.weight_first and not same_size(shape[-1], 1)
        if turns:
            x = self.emit(op.permute_dims(self.reshape(x, [math.prod(shape[:-2]), *shape[-2:]]), [0, 2, 1]))
        elif product.weight_first or same_size(shape[-2], 1):
            x = self.reshape(x, [math.prod(shape[:-2]), inputs])
        weight = self.emit(ir.call(self.weight_of(product, expert), [], relax.TensorType([inputs, outputs], "float32")))
        result = self.emit(op.matmul(x, weight))
        return self.emit(op.permute_dims(result, [0, 2, 1])) if turns else result

    def _operands(self, var: Var) -> list[relax.Expr]:
        return [self.products[var].operand] if var in self.products else tensors_of(self.graph, var)

    def _follows(self, var: Var, axis: int, members: Members, cut: Tokens) -> bool:
        axes = argument_axes(self.graph, var, axis, cut)
        rank = 0 if is_view(self.graph, var) else len(shape_of(var))
        pairs = zip(self._operands(var), axes or (), strict=False)
        return bool(axes) and all(members[x] == own and len(shape_of(x)) >= rank for x, own in pairs if x in members)


def _moves_nothing(graph: Graph, var: Var, shape: Sequence[Size]) -> bool:
    """A transposition, to this shape, that only moves axes of size 1."""
    if graph.operator(var) != "permute_dims":
        return False
    order = [int(axis) % len(shape) for axis in graph.attributes(var).axes or range(len(shape))[::-1]]
    moved = [axis for axis, size in zip(order, shape, strict=True) if not same_size(size, 1)]
    return moved == sorted(moved)
