"""Rewrite a region for one long sequence, which holds the needed tokens of the whole batch."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from tvm import relax
from tvm.relax import op

from sparsec import ir
from sparsec.ir import Size
from sparsec.ops.attention import Attention
from sparsec.passes.graph import Graph, Var
from sparsec.passes.lower.kernel_calls import kernel_call
from sparsec.passes.lower.padding.region import Exit, Region
from sparsec.passes.shapes import float_tensor, is_view, reshaped, same_shape, same_size, simplified
from sparsec.passes.tokenwise import argument_axes, rebuilt, shape_of, tensors_of
from sparsec.schedules.cpu.default.library import Builder
from sparsec.schedules.cpu.padding import HIDDEN


def pack(graph: Graph, region: Region, keep_tokens: Builder) -> None:
    graph.postpone(region.later)
    _Packing(graph, region, keep_tokens).run()


class _Packing:
    def __init__(self, graph: Graph, region: Region, keep_tokens: Builder) -> None:
        self._graph, self._region, self._tokens = graph, region, region.tokens
        self._members = [var for var in graph if var in region.axes]
        self._place = self._members[0]
        self._total = simplified(self._tokens.total)
        self._packed: dict[relax.Expr, relax.Expr] = {}
        self._gathered: dict[tuple[relax.Expr, int, int, bool], relax.Expr] = {}
        self._wanted = {way: self._wanted_by(way) for way in region.exits}
        self._slots, rows, self._offsets, count = self._choose_tokens(keep_tokens)
        self._count = graph.measure(count, self._place)
        self._rows = self._emit(op.strided_slice(rows, [0], [0], [self._count], assume_inbound=True))

    def run(self) -> None:
        for var in self._members:
            self._place = var
            self._packed[var] = self._emit(self._rebuilt(var), var.name)
        unpacked = []
        for way in self._region.exits:
            self._place = way.var if way.reader is None else way.reader
            unpacked.append(self._unpacked(way))
        for way, value in zip(self._region.exits[::-1], unpacked[::-1], strict=True):
            if way.reader is not None:
                tensors = [value if x.same_as(way.var) else x for x in tensors_of(self._graph, way.reader)]
                self._graph.replace(way.reader, rebuilt(self._graph, way.reader, tensors, shape_of(way.reader)))
            elif self._graph.value(way.var) is not None:
                self._graph.replace(way.var, op.reshape(value, shape_of(way.var)))

    def _emit(self, value: relax.Expr, name: str = "value") -> Var:
        return self._graph.emit(value, self._place, name)

    def _reshape(self, tensor: relax.Expr, shape: Sequence[Size]) -> relax.Expr:
        return reshaped(self._graph, tensor, shape, self._place)

    def _choose_tokens(self, keep_tokens: Builder) -> list[Var]:
        """The results of `keep_tokens`."""
        wanted = functools.reduce(lambda a, b: self._emit(op.maximum(a, b)), self._wanted.values())
        masks = [word for mask in self._region.masks for word in (mask, *ir.shape_of(mask)[:3])]
        sizes = (self._total, self._total, simplified(self._tokens.batch + 1), 1)
        types = relax.TupleType([relax.TensorType([size], "int64") for size in sizes])
        arguments = [self._tokens.batch, self._tokens.length, wanted, *masks]
        results = self._emit(kernel_call(self._graph, keep_tokens(len(self._region.masks)), arguments, types))
        return [self._emit(relax.TupleGetItem(results, at)) for at in range(len(sizes))]

    def _wanted_by(self, way: Exit) -> relax.Expr:
        """One or zero for each token of the batch."""
        if way.kind == "picked":
            return self._picked_by(way)
        if way.kind == "shown":
            return self._shown
        assert way.flags is not None and way.flagged is not None
        flags = way.flags
        while self._graph.operator(flags) == "broadcast_to" or (way.kind == "nonzero" and self._is_widened(flags)):
            flags = self._graph.arguments(flags)[0]
        zero = ir.constant(np.zeros((), ir.dtype_of(flags)))
        ones = self._emit(
            op.astype(self._emit((op.equal if way.kind == "zero" else op.not_equal)(flags, zero)), "float32")
        )
        shape = shape_of(way.flagged)
        ones = self._reshape(ones, ([1] * len(shape) + shape_of(ones))[-len(shape) :])
        each = self._of_tokens(shape, way.axis)
        if others := [
            at for at, size in enumerate(each) if same_size(size, 1) and not same_size(shape_of(ones)[at], 1)
        ]:
            ones = self._emit(op.max(ones, others, keepdims=True))
        return self._reshape(self._emit(op.broadcast_to(ones, each)), [self._total])

    def _is_widened(self, flags: relax.Expr) -> bool:
        return self._graph.operator(flags) == "astype" and ir.dtype_of(flags) == "float32"

    @functools.cached_property
    def _shown(self) -> relax.Expr:
        highest = [self._emit(op.max(mask, [1, 2])) for mask in self._region.masks]
        highest = functools.reduce(lambda a, b: self._emit(op.maximum(a, b)), highest)
        shown = self._emit(op.astype(self._emit(op.greater(highest, ir.number(-HIDDEN))), "float32"))
        return self._reshape(shown, [self._total])

    def _picked_by(self, way: Exit) -> relax.Expr:
        """Lets the reader pick from the tokens' numbers."""
        assert way.reader is not None
        shape = shape_of(way.var)
        numbers = self._emit(op.arange(0, self._total, 1, "int64"))
        numbers = self._reshape(numbers, self._of_tokens(shape, self._region.axes[way.var]))
        tensors = [self._emit(op.broadcast_to(numbers, shape)), *tensors_of(self._graph, way.reader)[1:]]
        count = [simplified(math.prod(shape_of(way.reader)))]
        picked = self._reshape(self._emit(rebuilt(self._graph, way.reader, tensors, shape_of(way.reader))), count)
        zeros, ones = (self._emit(op.broadcast_to(ir.number(n), size)) for n, size in ((0, [self._total]), (1, count)))
        return self._emit(op.scatter_elements(zeros, picked, ones))

    def _of_tokens(self, shape: Sequence[Size], axis: int) -> list[Size]:
        """The shape of a tensor that has one value for each token of this one."""
        kept = {axis} if self._tokens.is_merged(shape, axis) else {0, axis}
        return [size if at in kept else 1 for at, size in enumerate(shape)]

    def _packed_shape(self, shape: Sequence[Size], axis: int) -> list[Size]:
        first = shape[0] if self._tokens.is_merged(shape, axis) else 1
        return [self._count if at == axis else size for at, size in enumerate([first, *shape[1:]])]

    def _rebuilt(self, var: Var) -> relax.Expr:
        graph, axis = self._graph, self._region.axes[var]
        axes = argument_axes(graph, var, axis, self._tokens)
        assert axes is not None
        tensors = [self._argument(var, *pair) for pair in zip(tensors_of(graph, var), axes, strict=True)]
        shape = self._packed_shape(shape_of(var), axis)
        if attention := graph.spec(var, Attention):
            tensors[-1:-1] = self._offsets, self._rows
            return ir.call(replace(attention, packed=True), tensors, float_tensor(*shape))
        return rebuilt(graph, var, tensors, shape)

    def _argument(self, var: Var, tensor: relax.Expr, axis: int | None) -> relax.Expr:
        if tensor in self._packed or axis is None:
            return self._packed.get(tensor, tensor)
        graph, shape = self._graph, shape_of(tensor)
        keeps_axes = is_view(graph, var) or graph.operator(var) in ("take", "permute_dims", "call_pure_packed")
        rank = len(shape) if keeps_axes else max(len(shape), len(shape_of(var)))
        merged = self._tokens.is_merged(*((shape, axis) if keeps_axes else (shape_of(var), self._region.axes[var])))
        if (key := (tensor, rank, axis, merged)) not in self._gathered:
            self._gathered[key] = self._gather(*key)
        return self._gathered[key]

    def _gather(self, tensor: relax.Expr, rank: int, axis: int, merged: bool) -> relax.Expr:
        """The rows of the kept tokens, from a tensor that may be the same for all sequences or all places."""
        shape = ([1] * rank + shape_of(tensor))[-rank:]
        by_place, by_sequence = not same_size(shape[axis], 1), not merged and not same_size(shape[0], 1)
        if not by_place and not by_sequence:
            return tensor
        tensor, rows = self._reshape(tensor, shape), self._rows
        if not merged and by_place != by_sequence:
            length = self._emit(op.shape_to_tensor(relax.ShapeExpr([self._tokens.length])))
            rows = self._emit((op.floor_mod if by_place else op.floor_divide)(rows, length))
        if by_sequence:
            if axis > 1:
                tensor = self._emit(op.permute_dims(tensor, [*range(1, axis), 0, *range(axis, rank)]))
            tensor = self._reshape(tensor, [1, *shape[1:axis], simplified(shape[0] * shape[axis]), *shape[axis + 1 :]])
        return self._emit(op.take(tensor, rows, axis))

    def _unpacked(self, way: Exit) -> relax.Expr:
        shape, axis, packed = shape_of(way.var), self._region.axes[way.var], self._packed[way.var]
        if self._tokens.is_merged(shape, axis):
            whole = self._emit(op.take(packed, self._slots, axis))
        else:
            slots = self._reshape(self._slots, [self._tokens.batch, self._tokens.length])
            whole = self._emit(op.take(self._reshape(packed, shape_of(packed)[1:]), slots, axis - 1))
            if axis > 1:
                whole = self._emit(op.permute_dims(whole, [axis - 1, *range(axis - 1), *range(axis, len(shape))]))
        assert same_shape(shape_of(whole), shape)
        if way.kind == "picked":
            return whole
        wanted = self._emit(op.greater(self._reshape(self._wanted[way], self._of_tokens(shape, axis)), ir.number(0)))
        return self._emit(op.where(wanted, whole, ir.constant(np.array(way.filler).astype(ir.dtype_of(whole)))))
