"""Operators in terms of simpler ones, where TVM's own forms lose precision, print or use batch statistics."""

from collections.abc import Sequence

import numpy as np
from tvm import relax, te, tirx

from sparsec import ir
from sparsec.passes.remainder.library import is_row_operation
from sparsec.passes.remainder.rewriter import Rule, Site

op = relax.op


def _batch_norm(site: Site, call: relax.Call) -> relax.Expr:
    x, gain, shift, mean, variance = call.args
    axes = [call.attrs.axis]
    factor = site.emit(op.rsqrt(op.add(variance, _scalar(call.attrs.epsilon, variance))))
    factor = site.emit(op.multiply(factor, gain)) if call.attrs.scale else factor
    result = op.multiply(op.subtract(x, _along(site, mean, x, axes)), _along(site, factor, x, axes))
    result = op.add(result, _along(site, shift, x, axes)) if call.attrs.center else result
    return relax.Tuple([site.emit(result), mean, variance])


def _layer_norm(site: Site, call: relax.Call) -> relax.Expr | None:
    x, axes = call.args[0], list(call.attrs.axes)
    if is_row_operation(x, axes):
        return None
    return _affine(site, call, _standardise(site, x, axes, call.attrs.epsilon), axes)


def _instance_norm(site: Site, call: relax.Call) -> relax.Expr:
    standard = _standardise(site, call.args[0], list(call.attrs.axes), call.attrs.epsilon)
    return _affine(site, call, standard, [call.attrs.channel_axis])


def _group_norm(site: Site, call: relax.Call) -> relax.Expr:
    x, groups = call.args[0], call.attrs.num_groups
    shape = ir.shape_of(x)
    channel = call.attrs.channel_axis % len(shape)
    grouped = site.emit(op.reshape(x, [*shape[:channel], groups, shape[channel] // groups, *shape[channel + 1 :]]))
    others = [int(axis) % len(shape) for axis in call.attrs.axes]
    axes = sorted({channel + 1, *(axis + (axis >= channel) for axis in others)})
    standard = site.emit(op.reshape(_standardise(site, grouped, axes, call.attrs.epsilon), shape))
    return _affine(site, call, standard, [channel])


def _variance(site: Site, call: relax.Call) -> relax.Expr:
    axes = None if call.attrs.axis is None else list(call.attrs.axis)
    centred = site.emit(op.subtract(call.args[0], op.mean(call.args[0], axes, keepdims=True)))
    return op.mean(op.multiply(centred, centred), axes, keepdims=call.attrs.keepdims)


def _power(site: Site, call: relax.Call) -> relax.Expr | None:
    """TVM's own form prints a warning for a fixed exponent of 3 or more."""
    x, exponent = call.args[0], ir.array_of(call.args[1])
    if exponent is None or exponent.ndim:
        return None
    dtype = ir.dtype_of(x)

    def power(x: te.Tensor) -> te.Tensor:
        fixed = tirx.const(exponent.item(), dtype)
        return te.compute(x.shape, lambda *at: tirx.call_intrin(dtype, "tirx.pow", x(*at), fixed), name="power")

    return site.builder.call_te(power, x)


def _standardise(site: Site, x: relax.Expr, axes: list[int], epsilon: float) -> relax.Expr:
    centred = site.emit(op.subtract(x, op.mean(x, axes, keepdims=True)))
    variance = op.mean(op.multiply(centred, centred), axes, keepdims=True)
    return site.emit(op.multiply(centred, op.rsqrt(op.add(variance, _scalar(epsilon, x)))))


def _affine(site: Site, call: relax.Call, standard: relax.Expr, axes: Sequence[int]) -> relax.Expr:
    x, gain, shift = call.args
    result = op.multiply(standard, _along(site, gain, x, axes)) if call.attrs.scale else standard
    return op.add(result, _along(site, shift, x, axes)) if call.attrs.center else result


def _along(site: Site, parameter: relax.Expr, x: relax.Expr, axes: Sequence[int]) -> relax.Expr:
    """The parameter, shaped to broadcast over the other axes of x."""
    shape = ir.shape_of(x)
    kept = {int(axis) % len(shape) for axis in axes}
    return site.emit(op.reshape(parameter, [size if axis in kept else 1 for axis, size in enumerate(shape)]))


def _scalar(value: float, like: relax.Expr) -> relax.Expr:
    return ir.constant(np.array(value, ir.dtype_of(like)))


RULES: dict[str, Rule] = {
    "nn.batch_norm": _batch_norm,
    "nn.layer_norm": _layer_norm,
    "nn.instance_norm": _instance_norm,
    "nn.group_norm": _group_norm,
    "variance": _variance,
    "power": _power,
}
