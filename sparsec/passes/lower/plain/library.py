"""Operators that have a kernel of their own, because a plain loop nest would be slow or cannot express them."""

from collections.abc import Sequence
from math import prod

import numpy as np
from tvm import relax, tirx

from sparsec import ir
from sparsec.ir import Size
from sparsec.ops.algebra import Butterflies, Determinant
from sparsec.passes.lower.plain.rewriter import Rule, Site
from sparsec.schedules.cpu.default import algebra, rows


def is_row_operation(x: relax.Expr, axes: Sequence[int]) -> bool:
    """Whether x is fp32 and the axes are its last ones."""
    rank = x.ty.ndim
    return ir.dtype_of(x) == "float32" and sorted(int(a) % rank for a in axes) == list(range(rank - len(axes), rank))


def _as_matrix(x: relax.Expr, trailing: int) -> list[Size]:
    shape = ir.shape_of(x)
    return [prod(shape[: len(shape) - trailing]), prod(shape[len(shape) - trailing :])]


def _around(x: relax.Expr, axis: int) -> list[Size]:
    shape = ir.shape_of(x)
    axis %= len(shape)
    return [prod(shape[:axis]), shape[axis], prod(shape[axis + 1 :])]


def _strides(shape: Sequence[Size]) -> list[Size]:
    return [prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _bits_type(x: relax.Expr) -> str:
    """An unsigned type of the same width, so that kernels which only move data are shared."""
    dtype = ir.dtype_of(x)
    return f"uint{16 if dtype == 'bfloat16' else 8 if dtype.startswith('float8') else np.dtype(dtype).itemsize * 8}"


def _reduction(site: Site, call: relax.Call) -> relax.Expr | None:
    x = call.args[0]
    axes = range(x.ty.ndim) if call.attrs.axis is None else list(call.attrs.axis)
    if not axes or not is_row_operation(x, axes):
        return None
    kernel = site.kernels.reduction(ir.operator_name(call))
    return site.kernel(kernel, [x, *_as_matrix(x, len(axes))], call.ty)


def _softmax(site: Site, call: relax.Call) -> relax.Expr | None:
    x = call.args[0]
    if not is_row_operation(x, [call.attrs.axis]):
        return None
    kernel = site.kernels.softmax(ir.operator_name(call) == "nn.log_softmax")
    return site.kernel(kernel, [x, *_as_matrix(x, 1)], call.ty)


def _layer_norm(site: Site, call: relax.Call) -> relax.Expr:
    (x, gain, shift), attrs = call.args, call.attrs
    channels = ir.shape_of(x)[attrs.channel_axis] if ir.operator_name(call) == "nn.instance_norm" else 0
    kernel = site.kernels.norm(True, bool(attrs.scale), bool(attrs.center), attrs.epsilon, channels=channels)
    parameters = [gain] * bool(attrs.scale) + [shift] * bool(attrs.center)
    return site.kernel(kernel, [x, *parameters, *_as_matrix(x, len(attrs.axes))], call.ty)


def normalises_planes(call: relax.Call) -> bool:
    """Whether an instance norm has a fixed number of channels, and after them only the axes that it works along."""
    x, axes = call.args[0], list(call.attrs.axes)
    channel = call.attrs.channel_axis % x.ty.ndim
    channels = ir.shape_of(x)[channel]
    return (
        is_row_operation(x, axes)
        and channel == x.ty.ndim - len(axes) - 1
        and isinstance(channels, int)
        and channels > 0
    )


def _rms_norm(site: Site, call: relax.Call) -> relax.Expr | None:
    x, gain = call.args
    if not is_row_operation(x, list(call.attrs.axes)):
        return None
    kernel = site.kernels.norm(False, True, False, call.attrs.epsilon)
    return site.kernel(kernel, [x, gain, *_as_matrix(x, len(call.attrs.axes))], call.ty)


def _matmul(site: Site, call: relax.Call) -> relax.Expr | None:
    a, b = call.args
    if {ir.dtype_of(a), ir.dtype_of(b), ir.dtype_of(call)} != {"float32"}:
        return None
    left = ir.shape_of(a) if a.ty.ndim > 1 else [1, *ir.shape_of(a)]
    right = ir.shape_of(b) if b.ty.ndim > 1 else [*ir.shape_of(b), 1]
    if len(right) == 2:
        left = [prod(left[:-1]), left[-1]]
    rank = max(len(left), len(right)) - 2
    extents = ir.shape_of(call)[:rank]
    steps = [_broadcast_strides([1] * (rank + 2 - len(shape)) + shape)[:rank] for shape in (left, right)]
    axes = [size for axis in zip(extents, *steps, strict=True) for size in axis]
    return site.kernel(site.kernels.matmul(rank), [a, b, *axes, *left[-2:], right[-1]], call.ty)


def _broadcast_strides(shape: Sequence[Size]) -> list[Size]:
    def step(size: Size, stride: Size) -> Size:
        return stride * (min(size - 1, 1) if isinstance(size, int) else tirx.min(size - 1, 1))

    return [step(size, stride) for size, stride in zip(shape, _strides(shape), strict=True)]


def _concat(site: Site, call: relax.Call) -> relax.Expr:
    joined = call.args[0]
    count = len(joined.ty.fields)
    parts = list(joined.fields) if isinstance(joined, relax.Tuple) else [site.emit(joined[n]) for n in range(count)]
    axis = call.attrs.axis or 0
    widths = [prod(_around(part, axis)[1:]) for part in parts]
    return site.kernel(site.kernels.concat(count, _bits_type(call)), [*parts, *widths, _around(call, axis)[0]], call.ty)


def _permute_dims(site: Site, call: relax.Call) -> relax.Expr | None:
    x = call.args[0]
    shape = ir.shape_of(x)
    if any(isinstance(size, int) and size == 0 for size in shape):
        return None
    order = range(len(shape))[::-1] if call.attrs.axes is None else [int(a) % len(shape) for a in call.attrs.axes]
    runs = _moved_together([axis for axis in order if not (isinstance(shape[axis], int) and shape[axis] == 1)])
    if runs == sorted(runs):
        return relax.op.reshape(x, ir.shape_of(call))
    if runs[-1] == max(runs) or _bits_type(x) != "uint32":
        return None
    extents = [prod(shape[axis] for axis in run) for run in runs]
    axes = list(zip(extents, (_strides(shape)[run[-1]] for run in runs), _strides(extents), strict=True))
    row_count, x_stride, _ = axes.pop()
    column_count, _, y_stride = axes.pop(runs.index(max(runs)))
    kernel = site.kernels.transpose(len(axes))
    sizes = [*(size for axis in axes for size in axis), row_count, x_stride, column_count, y_stride]
    return site.kernel(kernel, [x, *sizes], call.ty)


def _moved_together(order: Sequence[int]) -> list[list[int]]:
    """Cut a permutation into runs of axes that are neighbours both before and after it."""
    following = dict(zip(sorted(order), sorted(order)[1:], strict=False))
    runs: list[list[int]] = []
    for axis in order:
        if runs and following.get(runs[-1][-1]) == axis:
            runs[-1].append(axis)
        else:
            runs.append([axis])
    return runs


def _scan(site: Site, call: relax.Call) -> relax.Expr:
    x, axis = call.args[0], call.attrs.axis
    product = ir.operator_name(call) == "cumprod"
    kernel = site.kernels.scan(product, bool(call.attrs.exclusive), ir.dtype_of(x), ir.dtype_of(call))
    return site.kernel(kernel, [x, *([1, prod(ir.shape_of(x)), 1] if axis is None else _around(x, axis))], call.ty)


def _sort(site: Site, call: relax.Call) -> relax.Expr:
    x, attrs, name = call.args[0], call.attrs, ir.operator_name(call)
    wanted = attrs.ret_type if name == "topk" else "values" if name == "sort" else "indices"
    shape = list((call.ty.fields[0] if wanted == "both" else call.ty).shape.values)
    index_type = "int64" if name == "sort" else str(attrs.dtype)
    kernel = site.kernels.top_k(bool(attrs.largest if name == "topk" else attrs.descending), ir.dtype_of(x), index_type)
    types = relax.TupleType([relax.TensorType(shape, dtype) for dtype in (ir.dtype_of(x), index_type)])
    both = site.kernel(kernel, [x, *_around(x, attrs.axis), shape[attrs.axis]], types)
    return both if wanted == "both" else relax.TupleGetItem(site.emit(both), int(wanted == "indices"))


def _algebra(site: Site, call: relax.Call) -> relax.Expr | None:
    if ir.spec_of(call, Butterflies):
        x, stages, roots = ir.arguments_of(call)
        sizes = [stages, ir.shape_of(roots)[1], prod(ir.shape_of(x)[1:])]
        return site.kernel(site.kernels.butterflies(ir.dtype_of(x)), [x, roots, *sizes], call.ty)
    if ir.spec_of(call, Determinant):
        (x,) = ir.arguments_of(call)
        (count, side, _), dtype = ir.shape_of(x), ir.dtype_of(x)
        pitch = (side + algebra.ROW_MULTIPLE - 1) // algebra.ROW_MULTIPLE * algebra.ROW_MULTIPLE
        types = relax.TupleType([call.ty, relax.TensorType([count, side, pitch], dtype)])
        both = site.kernel(site.kernels.determinant(dtype), [x, count, side, pitch], types)
        return relax.TupleGetItem(site.emit(both), 0)
    return None


RULES: dict[str, Rule] = {
    **dict.fromkeys(rows.REDUCTIONS, _reduction),
    "nn.softmax": _softmax,
    "nn.log_softmax": _softmax,
    "nn.layer_norm": _layer_norm,
    "nn.instance_norm": _layer_norm,
    "nn.rms_norm": _rms_norm,
    "matmul": _matmul,
    "concat": _concat,
    "permute_dims": _permute_dims,
    "cumsum": _scan,
    "cumprod": _scan,
    "topk": _sort,
    "sort": _sort,
    "argsort": _sort,
    "call_pure_packed": _algebra,
}
