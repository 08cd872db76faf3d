"""`SumWindows` as plain loops, for the targets and types that have no kernel for it."""

from functools import partial

from tvm import relax, te, tirx

from sparsec import ir
from sparsec.ops.windows import SumWindows
from sparsec.passes.lower.plain.rewriter import Rule, Site
from sparsec.schedules.tir import index


def _sum_windows(site: Site, call: relax.Call) -> relax.Expr | None:
    if not (spec := ir.spec_of(call, SumWindows)):
        return None
    columns, *before = ir.arguments_of(call)
    shape = [index(size) for size in ir.shape_of(call)]
    return site.builder.call_te(partial(_summed, spec), columns, shape, before, primfunc_name_hint="sum_windows")


def _summed(spec: SumWindows, source: te.Tensor, shape: list[tirx.Expr], before: list[tirx.Expr]) -> te.Tensor:
    rank = len(before)

    def element(*at: tirx.Expr) -> tirx.Expr:
        taps = [te.reduce_axis((0, source.shape[2 + axis])) for axis in range(rank)]
        places, inside = [], []
        for axis, (tap, stride) in enumerate(zip(taps, spec.strides, strict=True)):
            offset = at[2 + axis] + before[axis] - tap.var * spec.dilations[axis]
            places.append(offset // stride)
            inside += [offset >= 0, tirx.EQ(offset % stride, index(0)), places[-1] < source.shape[2 + rank + axis]]
        entry = source(*at[:2], *taps, *places)
        return te.sum(tirx.if_then_else(tirx.all(*inside), entry, tirx.const(0, source.dtype)), axis=taps)

    return te.compute(shape, element, "sum_windows")


RULES: dict[str, Rule] = {"call_pure_packed": _sum_windows}
