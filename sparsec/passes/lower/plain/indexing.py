"""Gathers and scatters. A kernel of its own checks the indices first, so the loops that use them need no branch."""

from collections.abc import Sequence
from math import prod

import numpy as np
from tvm import relax, te

from sparsec import ir
from sparsec.ir import Size
from sparsec.passes.lower.plain.rewriter import Rule, Site


def _checked(site: Site, indices: relax.Expr, limits: Sequence[Size]) -> relax.Expr:
    """As int64 from zero. With several limits, the last axis holds a coordinate for each."""
    if not isinstance(indices.ty, relax.TensorType):
        indices = site.emit(relax.op.reshape(relax.op.shape_to_tensor(relax.ShapeExpr([indices])), []))
    known = ir.array_of(indices)
    if known is not None and all(isinstance(limit, int) for limit in limits):
        bounds = np.array(limits).squeeze()
        if np.all((-bounds <= known) & (known < bounds)):
            return ir.constant(np.where(known < 0, known + bounds, known).astype(np.int64))
    message = f"index {{}} is out of range in node {site.node!r}"
    if len(limits) == 1 and isinstance(limits[0], int):
        message += f", whose axis has {limits[0]} entries"
    shape = ir.shape_of(indices)
    kernel = site.kernels.check_indices(ir.dtype_of(indices), len(limits), message)
    count = prod(shape if len(limits) == 1 else shape[:-1])
    return site.emit(site.kernel(kernel, [indices, count, *limits], relax.TensorType(shape, "int64")))


def _take(site: Site, call: relax.Call) -> relax.Expr | None:
    data, indices = call.args
    if call.attrs.mode != "fast":
        return None
    if call.attrs.axis is None:
        data = site.emit(relax.op.flatten(data))
    axis = (call.attrs.axis or 0) % data.ty.ndim

    def take(data: te.Tensor, indices: te.Tensor) -> te.Tensor:
        shape, end = list(data.shape), axis + len(indices.shape)
        shape[axis : axis + 1] = indices.shape
        return te.compute(shape, lambda *at: data(*at[:axis], indices(*at[axis:end]), *at[end:]), name="take")

    return site.builder.call_te(take, data, _checked(site, indices, [ir.shape_of(data)[axis]]))


def _gather_elements(site: Site, call: relax.Call) -> relax.Expr:
    data, indices = call.args
    axis = call.attrs.axis % data.ty.ndim

    def gather(data: te.Tensor, indices: te.Tensor) -> te.Tensor:
        return te.compute(indices.shape, lambda *at: data(*at[:axis], indices(*at), *at[axis + 1 :]), name="gather")

    return site.builder.call_te(gather, data, _checked(site, indices, [ir.shape_of(data)[axis]]))


def _gather_nd(site: Site, call: relax.Call) -> relax.Expr:
    data, indices = call.args
    batch, axes, places = call.attrs.batch_dims, ir.shape_of(indices)[-1], indices.ty.ndim - 1

    def gather(data: te.Tensor, indices: te.Tensor) -> te.Tensor:
        return te.compute(
            [*indices.shape[:-1], *data.shape[batch + axes :]],
            lambda *at: data(*at[:batch], *(indices(*at[:places], axis) for axis in range(axes)), *at[places:]),
            name="gather",
        )

    return site.builder.call_te(gather, data, _checked(site, indices, ir.shape_of(data)[batch : batch + axes]))


def _scatter_elements(site: Site, call: relax.Call) -> relax.Expr:
    data, indices, updates = call.args
    shape = ir.shape_of(data)
    axis = call.attrs.axis % len(shape)
    kernel = site.kernels.scatter_elements(len(shape), axis, ir.dtype_of(data), str(call.attrs.reduction))
    checked = _checked(site, indices, [shape[axis]])
    return site.kernel(kernel, [data, checked, updates, *shape, *ir.shape_of(indices)], call.ty)


def _scatter_nd(site: Site, call: relax.Call) -> relax.Expr:
    data, indices, updates = call.args
    shape, (*places, axes) = ir.shape_of(data), ir.shape_of(indices)
    kernel = site.kernels.scatter_slices(axes, ir.dtype_of(data), str(call.attrs.reduction))
    checked = _checked(site, indices, shape[:axes])
    return site.kernel(kernel, [data, checked, updates, *shape[:axes], prod(shape[axes:]), prod(places)], call.ty)


RULES: dict[str, Rule] = {
    "take": _take,
    "gather_elements": _gather_elements,
    "gather_nd": _gather_nd,
    "scatter_elements": _scatter_elements,
    "scatter_nd": _scatter_nd,
}
