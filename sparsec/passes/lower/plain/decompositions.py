"""Operators in terms of simpler ones, where TVM's own forms lose precision, print or use batch statistics."""

from collections.abc import Sequence

import numpy as np
from tvm import relax, te, tirx

from sparsec import ir
from sparsec.epilogues import functions
from sparsec.passes.fuse.steps.activations import match_activation
from sparsec.passes.fuse.steps.match import Site as StepSite
from sparsec.passes.graph import Graph, block_pass
from sparsec.passes.lower.plain.library import is_row_operation, normalises_planes
from sparsec.passes.lower.plain.rewriter import Rule, Site
from sparsec.passes.shapes import is_float_tensor
from sparsec.passes.tokenwise import tensors_of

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


def _instance_norm(site: Site, call: relax.Call) -> relax.Expr | None:
    if normalises_planes(call):
        return None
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


@block_pass
def recognise_gelu(graph: Graph) -> None:
    """Where no layer has taken it in. Its own polynomial is much shorter than the error function's."""
    for var in graph:
        for source in tensors_of(graph, graph.arguments(var)[0]) if graph.operator(var) == "erf" else ():
            for match in match_activation(StepSite(graph, source, 0)) if is_float_tensor(source) else ():
                if match.steps[0].name == "gelu":
                    graph.replace(match.result, op.nn.gelu(source))
                    break


def _gelu(site: Site, call: relax.Call) -> relax.Expr | None:
    def gelu(x: te.Tensor) -> te.Tensor:
        return te.compute(x.shape, lambda *at: functions.gelu(x(*at)), name="gelu")

    return site.builder.call_te(gelu, call.args[0]) if ir.dtype_of(call) == "float32" else None


def _gelu_tanh(site: Site, call: relax.Call) -> relax.Expr:
    x = call.args[0]
    slope = op.add(_scalar(1, x), op.multiply(_scalar(0.044715, x), op.multiply(x, x)))
    return op.multiply(x, op.sigmoid(op.multiply(op.multiply(x, _scalar(2 * (2 / np.pi) ** 0.5, x)), slope)))


def _log_softmax(site: Site, call: relax.Call) -> relax.Expr | None:
    """One of the largest entries is left out of the sum, so that log1p keeps the precision of a result near 0."""
    x, axes = call.args[0], [call.attrs.axis]
    if is_row_operation(x, axes):
        return None
    zero, one = _scalar(0, x), _scalar(1, x)
    shifted = site.emit(op.subtract(x, op.max(x, axes, keepdims=True)))
    top = site.emit(op.equal(shifted, zero))
    ties = op.subtract(op.sum(op.where(top, one, zero), axes, keepdims=True), one)
    others = site.emit(op.add(ties, op.sum(op.where(top, zero, op.exp(shifted)), axes, keepdims=True)))
    return op.subtract(shifted, site.emit(site.builder.call_te(_each, others, "log1p")))


def _each(x: te.Tensor, function: str, *numbers: float) -> te.Tensor:
    """Call a function of the C library on every element."""
    name, fixed = function + "f" * (str(x.dtype) == "float32"), [tirx.const(number, x.dtype) for number in numbers]
    return te.compute(x.shape, lambda *at: tirx.call_pure_extern(x.dtype, name, x(*at), *fixed), name=function)


def _power(site: Site, call: relax.Call) -> relax.Expr | None:
    """TVM's own form prints a warning for a fixed exponent of 3 or more."""
    x, exponent = call.args[0], ir.array_of(call.args[1])
    if exponent is None or exponent.ndim:
        return None
    if exponent in (2, 3):
        return op.multiply(x, x if exponent == 2 else op.multiply(x, x))
    return site.builder.call_te(_each, x, "pow", exponent.item())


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
    "nn.log_softmax": _log_softmax,
    "nn.gelu": _gelu,
    "nn.gelu_tanh": _gelu_tanh,
    "power": _power,
}
