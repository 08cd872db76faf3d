"""Questions about symbolic shapes that several passes ask."""

import math
from collections.abc import Sequence

import numpy as np
import tvm
import tvm_ffi
from tvm import relax, tirx

from sparsec.ir import VIEWS, Size, array_of, dtype_of, shape_of
from sparsec.passes.graph import Graph, Var


def simplified(size: Size) -> Size:
    size = size if isinstance(size, int) else tvm.sym.Analyzer().simplify(size)
    return int(size) if isinstance(size, tirx.IntImm) else size


def same_size(first: Size, second: Size) -> bool:
    """Whether they are provably equal."""
    if isinstance(first, int) or isinstance(second, int):
        return isinstance(first, int) and isinstance(second, int) and first == second
    return tvm_ffi.structural_equal(first, second) or same_size(simplified(first - second), 0)


def same_shape(first: Sequence[Size], second: Sequence[Size]) -> bool:
    return len(first) == len(second) and all(map(same_size, first, second))


def is_float_tensor(expr: relax.Expr) -> bool:
    """An fp32 tensor of known shape, with at least one axis."""
    ty = expr.ty
    known = isinstance(ty, relax.TensorType) and isinstance(ty.shape, relax.ShapeExpr)
    return known and ty.ndim > 0 and dtype_of(expr) == "float32"


def tokens_of(tensor: relax.Expr) -> Size:
    """All axes but the last, as one."""
    return simplified(math.prod(shape_of(tensor)[:-1]))


def features_of(tensor: relax.Expr) -> int | None:
    size = shape_of(tensor)[-1] if is_float_tensor(tensor) else None
    return size if isinstance(size, int) else None


def is_view(graph: Graph, var: relax.Expr) -> bool:
    """The same values in the same order, under another shape."""
    return graph.operator(var) in VIEWS


def unviewed(graph: Graph, tensor: relax.Expr) -> relax.Expr:
    while is_view(graph, tensor):
        tensor = graph.arguments(tensor)[0]
    return tensor


def order_of(graph: Graph, var: relax.Expr) -> list[int]:
    """The axes that a permute_dims takes, in turn."""
    rank = var.ty.ndim
    return [int(axis) % rank for axis in graph.attributes(var).axes or range(rank)[::-1]]


def last_two_swapped(rank: int) -> list[int]:
    return [*range(rank - 2), rank - 1, rank - 2]


def before_swap(graph: Graph, var: relax.Expr) -> relax.Expr | None:
    """The tensor whose last two axes it has swapped."""
    swaps = graph.operator(var) == "permute_dims" and order_of(graph, var) == last_two_swapped(var.ty.ndim)
    return graph.arguments(var)[0] if swaps else None


def only_regroups_tokens(graph: Graph, var: relax.Expr) -> bool:
    """A view that keeps the last axis, and so means nothing to a linear layer."""
    features = features_of(var) if is_view(graph, var) else None
    return features is not None and features == features_of(graph.arguments(var)[0])


def ungrouped(graph: Graph, tensor: relax.Expr) -> relax.Expr:
    """The tensor before any such views."""
    while only_regroups_tokens(graph, tensor):
        tensor = graph.arguments(tensor)[0]
    return tensor


def readers(graph: Graph, tensor: relax.Expr) -> list[Var]:
    """Its users, looking through such views."""
    users = graph.users(tensor)
    return [reader for u in users for reader in (readers(graph, u) if only_regroups_tokens(graph, u) else [u])]


def filled_with(graph: Graph, tensor: relax.Expr) -> float | None:
    """The one value that a constant, or a broadcast of one, has everywhere."""
    while graph.operator(tensor) == "broadcast_to":
        tensor = graph.arguments(tensor)[0]
    array = array_of(tensor)
    return float(array.flat[0]) if array is not None and np.unique(array).size == 1 else None


def reshaped(graph: Graph, tensor: relax.Expr, shape: Sequence[Size], before: Var) -> relax.Expr:
    if same_shape(shape_of(tensor), shape):
        return tensor
    return graph.emit(relax.op.reshape(tensor, list(shape)), before)


def float_tensor(*shape: Size) -> relax.Type:
    return relax.TensorType(list(shape), "float32")
