"""Tensors as formulas, read back from the PrimFuncs that TVM makes out of tensor expressions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import tvm
import tvm_ffi
from tvm import relax, s_tir, tirx

from sparsec import ir
from sparsec.ir import Size

_REDUCTION = 2  # IterVar.CommReduce


@dataclass(frozen=True)
class Block:
    """`buffer[axes] = value`, repeated over the reduced axes after `buffer[axes] = initial`."""

    buffer: tirx.Buffer
    axes: Sequence[tirx.Expr]
    reduced: Sequence[tirx.IterVar]
    value: tirx.Expr
    initial: tirx.Expr | None
    reads: Sequence[tirx.Buffer]
    loads: int
    divides_or_calls: bool


@dataclass(eq=False)
class Tensor:
    """Either in memory, or still a formula that its reader may evaluate in place."""

    shape: list[Size]
    dtype: str
    stored: relax.Expr | None = None
    block: Block | None = None
    tensors: dict[tirx.Var, "Tensor"] = field(default_factory=dict)  # what the block's buffers stand for
    sizes: dict[tirx.Var, tirx.Expr] = field(default_factory=dict)  # and its size variables

    @property
    def operands(self) -> list["Tensor"]:
        return [self.tensors[buffer] for buffer in self.block.reads] if self.block else []

    def cone(self) -> list["Tensor"]:
        """This tensor, and all that computing it evaluates or loads."""
        found = {self: None}
        if self.stored is None:
            for operand in self.operands:
                found.update(dict.fromkeys(operand.cone()))
        return list(found)


def in_memory(value: relax.Expr) -> Tensor:
    return Tensor(ir.shape_of(value), ir.dtype_of(value), value)


def read_blocks(function: tirx.PrimFunc) -> list[Block] | None:
    """None unless the function is a sequence of formulas that each fill one whole buffer."""
    if not isinstance(function.body, s_tir.SBlockRealize) or "tirx.is_scheduled" in (function.attrs or {}):
        return None
    body = function.body.block.body
    blocks = [_read_block(nest) for nest in (body.seq if isinstance(body, tirx.SeqStmt) else [body])]
    if None in blocks or len({block.buffer for block in blocks if block}) < len(blocks):
        return None
    return [block for block in blocks if block]


def instantiate(
    function: tirx.PrimFunc, blocks: Sequence[Block], arguments: Sequence[Tensor | tirx.Expr], results: Sequence[Tensor]
) -> None:
    """Give the results of one call their formulas."""
    tensors: dict[tirx.Var, Tensor] = {}
    sizes: dict[tirx.Var, tirx.Expr] = {}
    for parameter, argument in zip(function.params, [*arguments, *results], strict=True):
        if isinstance(argument, Tensor):
            tensors[parameter] = argument
            for dimension, size in zip(parameter.shape, argument.shape, strict=True):
                if isinstance(dimension, tirx.Var):
                    sizes.setdefault(dimension, tirx.IntImm("int64", size) if isinstance(size, int) else size)
        else:
            sizes[parameter] = argument
    for block in blocks:
        if block.buffer not in tensors:
            shape = [substitute(size, sizes) for size in block.buffer.shape]
            tensors[block.buffer] = Tensor([_plain(size) for size in shape], str(block.buffer.dtype))
        tensor = tensors[block.buffer]
        tensor.block, tensor.tensors, tensor.sizes = block, tensors, sizes


def substitute(expr: tirx.Expr, values: dict[tirx.Var, tirx.Expr]) -> tirx.Expr:
    return tvm_ffi.structural_map(expr, (tvm.ir.Var, lambda variable: values.get(variable, variable)), order="post")


def _plain(size: tirx.Expr) -> Size:
    size = tvm.sym.Analyzer().simplify(size)
    return int(size) if isinstance(size, tirx.IntImm) else size


def _read_block(nest: tirx.Stmt) -> Block | None:
    while isinstance(nest, tirx.For):
        nest = nest.body
    if not isinstance(nest, s_tir.SBlockRealize) or not isinstance(store := nest.block.body, tirx.BufferStore):
        return None
    block = nest.block
    reduced = [axis for axis in block.iter_vars if axis.iter_type == _REDUCTION]
    spatial = [axis.var for axis in block.iter_vars if axis.iter_type != _REDUCTION]
    if store.indices and not _same(store.indices, spatial):
        return None
    if block.init is not None and not isinstance(block.init, tirx.BufferStore):
        return None
    nodes = list(_nodes(store.value))
    loaded = [node.source for node in nodes if isinstance(node, tvm.ir.TensorLoad)]
    return Block(
        buffer=store.buffer,
        axes=list(store.indices),
        reduced=reduced,
        value=store.value,
        initial=None if block.init is None else block.init.value,
        reads=[buffer for buffer in dict.fromkeys(loaded) if not buffer.same_as(store.buffer)],
        loads=len(loaded),
        divides_or_calls=any(
            isinstance(node, tirx.Div | tirx.FloorDiv | tirx.FloorMod | tvm.ir.Call) for node in nodes
        ),
    )


def _same(first: Sequence[tirx.Expr], second: Sequence[tirx.Expr]) -> bool:
    return len(first) == len(second) and all(a.same_as(b) for a, b in zip(first, second, strict=True))


def _nodes(expr: tirx.Expr) -> Iterator[tirx.Expr]:
    found: list[tirx.Expr] = []
    tvm_ffi.structural_walk(expr, (tirx.Expr, lambda node: found.append(node)))
    return iter(found)
