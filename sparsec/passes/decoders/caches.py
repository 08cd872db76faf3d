"""Let the caller lend a cache, so that a call adds its tokens in place and attention reads them there."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import tvm
from tvm import relax, tirx

from sparsec import ir
from sparsec.ops.attention import Attention
from sparsec.ops.cache import InPlace, Prefix, Room
from sparsec.passes.decoders.appends import Append, find_appends, results_of
from sparsec.passes.graph import Graph, Var, graph_pass, module_pass
from sparsec.passes.shapes import is_view, same_shape
from sparsec.passes.slices import fixed_spans


@dataclass(frozen=True)
class CacheKernels:
    """A target's builders, with the arguments of those in schedules/cpu/cache.py."""

    append: Callable[[str, str, int, bool], tirx.PrimFunc]
    convert: Callable[[str, str], tirx.PrimFunc]
    halves: bool  # they read and write fp16


@module_pass
def keep_caches(module: tvm.IRModule, precision: int, kernels: CacheKernels) -> tvm.IRModule:
    """Only for a cache that nothing but fused attention reads."""

    def rewrite(graph: Graph) -> None:
        if not (results := results_of(graph)) or not results[0].same_as(module["main"].body.body):
            return  # a branch copies what it gives
        for append in list(find_appends(graph, set(module["main"].params))):
            readers, dtype = _readers(graph, append, append.joined), ir.dtype_of(append.input)
            halves = kernels.halves
            if readers and _is_only_extended(graph, append) and dtype in ("float32", "float16")[: 1 + halves]:
                _extend_in_place(graph, append, readers, "float16" if precision < 32 and halves else dtype, kernels)

    return graph_pass("KeepCaches", rewrite)(module)


def _is_only_extended(graph: Graph, append: Append) -> bool:
    var: Var | None = append.input
    while var is not None and not var.same_as(append.joined):
        var = graph.only_user(var)
    results = results_of(graph)
    assert results
    is_given_once = sum(output.same_as(append.output) for output in results[1]) == 1
    return var is not None and is_given_once and isinstance(ir.shape_of(append.joined)[3], int)


def _readers(graph: Graph, append: Append, cache: Var) -> list[tuple[Var, Var]] | None:
    """Each attention, and the start of the cache that it reads. None if anything else reads it."""
    results, found = results_of(graph), []
    assert results
    for user in graph.users(cache):
        if attention := graph.spec(user, Attention):
            places = [at for at, argument in enumerate(graph.arguments(user)) if argument.same_as(cache)]
            if not all(at in (1, 2) and attention.operands[at].layout == "heads" for at in places):
                return None
            found.append((user, cache))
        elif user.same_as(append.output) or _is_prefix(graph, user):
            if (further := _readers(graph, append, user)) is None:
                return None
            found += further
        elif not (user.same_as(results[0]) and cache.same_as(append.output)):
            return None
    return found


def _is_prefix(graph: Graph, var: Var) -> bool:
    if is_view(graph, var):
        return same_shape(ir.shape_of(var), ir.shape_of(graph.arguments(var)[0]))
    spans = fixed_spans(graph, var) or {}
    return [(axis, span.start, span.step or 1) for axis, span in spans.items()] == [(2, 0, 1)]


def _extend_in_place(
    graph: Graph, append: Append, readers: list[tuple[Var, Var]], stored: str, kernels: CacheKernels
) -> None:
    shape, dtype, place = ir.shape_of(append.joined), ir.dtype_of(append.input), append.joined
    batch, heads, length, size = shape
    assert isinstance(size, int)

    def call(kernel: tirx.PrimFunc, arguments: list[relax.Expr], result: str) -> relax.Call:
        spec = InPlace(graph.add_kernel(kernel), stored=stored)
        return ir.call(spec, arguments, relax.TensorType(shape, result))

    room = graph.emit(ir.call(Room(), [append.input], relax.ShapeType(ndim=1)), place)
    sizes = [batch, heads, ir.shape_of(append.input)[2], ir.shape_of(append.new)[2], length]
    arguments = [append.input, append.new, room, *map(relax.prim_value, sizes)]
    kernel = kernels.append(dtype, stored, size, append.starts is not None)
    cache = graph.emit(call(kernel, arguments + ([] if append.starts is None else [append.starts]), stored), place)
    for reader, part in readers:
        attention, given = graph.spec(reader, Attention), graph.arguments(reader)
        assert attention
        prefix = graph.emit(ir.call(Prefix(), [cache], relax.TensorType(ir.shape_of(part), stored)), reader)
        key, value = (
            replace(own, layout="cache", stored=stored) if argument.same_as(part) else own
            for own, argument in zip(attention.operands[1:], given[1:3], strict=True)
        )
        given = [prefix if argument.same_as(part) else argument for argument in given]
        attention = replace(attention, key=key, value=value)
        graph.respecify(reader, attention, given)
    count = relax.prim_value(batch * heads * length * size)
    shown = cache if stored == dtype else call(kernels.convert(stored, dtype), [cache, count], dtype)
    graph.replace(append.output, shown)
