"""ONNX operators in PyTorch, for those that lie between a layer and an output. onnxruntime computes the others."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor
from torch.nn import functional

_TYPES = {
    onnx.TensorProto.FLOAT: torch.float32,
    onnx.TensorProto.DOUBLE: torch.float64,
    onnx.TensorProto.BOOL: torch.bool,
    onnx.TensorProto.INT32: torch.int32,
    onnx.TensorProto.INT64: torch.int64,
    onnx.TensorProto.UINT8: torch.uint8,
    onnx.TensorProto.INT8: torch.int8,
}


def _ints(values: Any) -> list[int]:
    return list(values) if isinstance(values, list | tuple) else values.reshape(-1).tolist()


def _divide(a: Tensor, b: Tensor) -> Tensor:
    return a / b if a.is_floating_point() else torch.div(a, b, rounding_mode="trunc")


def _gemm(
    a: Tensor, b: Tensor, c: Any = None, *, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0
) -> Tensor:
    product = alpha * ((a.T if transA else a) @ (b.T if transB else b))
    return product if c is None else product + beta * c


def _pads(x: Tensor, window: list[int], attributes: dict[str, Any]) -> tuple[list[int], list[int], list[int]]:
    """With the strides and the dilations."""
    strides, dilations = (attributes.get(name, [1] * len(window)) for name in ("strides", "dilations"))
    if not (same := attributes.get("auto_pad", b"")).startswith(b"SAME"):
        return attributes.get("pads", [0] * 2 * len(window)), strides, dilations
    axes = zip(x.shape[2:], window, strides, dilations, strict=True)
    totals = [
        max((math.ceil(size / step) - 1) * step + gap * (taps - 1) + 1 - size, 0) for size, taps, step, gap in axes
    ]
    halves = [total // 2 for total in totals], [total - total // 2 for total in totals]
    first, last = halves if same == b"SAME_UPPER" else halves[::-1]
    return first + last, strides, dilations


def _padded(x: Tensor, pads: list[int], value: float = 0.0, mode: str = "constant") -> Tensor:
    half = len(pads) // 2
    pairs = [pad for axis in reversed(range(half)) for pad in (pads[axis], pads[half + axis])]
    return functional.pad(x, pairs, mode, value if mode == "constant" else None) if any(pads) else x


def _conv(x: Tensor, weight: Tensor, bias: Any = None, *, group: int = 1, **attributes: Any) -> Tensor:
    pads, strides, dilations = _pads(x, list(weight.shape[2:]), attributes)
    if pads[: len(strides)] != pads[len(strides) :]:
        x, pads = _padded(x, pads), [0] * len(pads)
    return getattr(functional, f"conv{len(strides)}d")(x, weight, bias, strides, pads[: len(strides)], dilations, group)


def _max_pool(x: Tensor, *, kernel_shape: list[int], ceil_mode: int = 0, **attributes: Any) -> Tensor:
    pads, strides, dilations = _pads(x, kernel_shape, attributes)
    pool = getattr(functional, f"max_pool{len(strides)}d")
    return pool(_padded(x, pads, -math.inf), kernel_shape, strides, 0, dilations, bool(ceil_mode))


def _average_pool(
    x: Tensor, *, kernel_shape: list[int], ceil_mode: int = 0, count_include_pad: int = 0, **attributes: Any
) -> Tensor:
    pads, strides, _ = _pads(x, kernel_shape, attributes)
    pool = getattr(functional, f"avg_pool{len(strides)}d")
    sums, counts = (
        pool(_padded(each, pads), kernel_shape, strides, 0, bool(ceil_mode)) for each in (x, torch.ones_like(x[:1, :1]))
    )
    return sums if count_include_pad else sums / counts


def _pad(x: Tensor, pads: Any, value: Any = None, axes: Any = None, *, mode: bytes = b"constant") -> Tensor:
    given, full = _ints(pads), [0] * 2 * x.ndim
    for at, axis in enumerate(range(x.ndim) if axes is None else _ints(axes)):
        full[axis % x.ndim], full[x.ndim + axis % x.ndim] = given[at], given[len(given) // 2 + at]
    if mode == b"constant":
        return _padded(x, full, 0.0 if value is None else float(value))
    name = {b"reflect": "reflect", b"edge": "replicate", b"wrap": "circular"}[mode]
    return _padded(x, full[2 : x.ndim] + full[x.ndim + 2 :], mode=name)


def _per_channel(vector: Tensor, x: Tensor) -> Tensor:
    return vector.reshape(-1, *[1] * (x.ndim - 2))


def _batch_norm(
    x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, *, epsilon: float = 1e-5, **_: Any
) -> Tensor:
    factor = scale * (variance.detach() + epsilon).rsqrt()
    return torch.addcmul(_per_channel(bias - mean.detach() * factor, x), x, _per_channel(factor, x))


def _layer_norm(
    x: Tensor, scale: Tensor, bias: Any = None, *, axis: int = -1, epsilon: float = 1e-5, **_: Any
) -> Tensor:
    return functional.layer_norm(x.float(), x.shape[axis:], scale, bias, epsilon)


def _rms_norm(x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, **_: Any) -> Tensor:
    return functional.rms_norm(x.float(), list(x.shape[axis:]), scale, epsilon)


def _reduction(reduce: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def apply(x: Tensor, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
        listed = [] if axes is None else _ints(axes)
        return (
            x
            if noop_with_empty_axes and not listed
            else reduce(x, dim=listed or list(range(x.ndim)), keepdim=bool(keepdims))
        )

    return apply


def _reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    return x.reshape([size if size or allowzero else x.shape[at] for at, size in enumerate(_ints(shape))])


def _unsqueeze(x: Tensor, axes: Any) -> Tensor:
    listed = _ints(axes)
    return functools.reduce(torch.unsqueeze, sorted(axis % (x.ndim + len(listed)) for axis in listed), x)


def _slice(x: Tensor, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Tensor:
    for at, (start, end) in enumerate(zip(_ints(starts), _ints(ends), strict=True)):
        axis, step = at if axes is None else _ints(axes)[at] % x.ndim, 1 if steps is None else _ints(steps)[at]
        places = range(x.shape[axis])[start:end:step]
        if step > 0:
            x = x[(slice(None),) * axis + (slice(places.start, places.stop, step),)]
        else:
            x = x.index_select(axis, torch.tensor(places, device=x.device))
    return x


def _gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis %= x.ndim
    picked = x.index_select(axis, indices.reshape(-1).to(x.device) % x.shape[axis])
    return picked.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def _split(x: Tensor, split: Any = None, *, axis: int = 0, num_outputs: int) -> tuple[Tensor, ...]:
    return x.split(math.ceil(x.shape[axis] / num_outputs) if split is None else _ints(split), axis)


def _resize(
    x: Tensor, roi: Any, scales: Any, sizes: Any = None, *, mode: bytes = b"nearest", **attributes: Any
) -> Tensor:
    wanted = (
        _ints(sizes)[2:] if sizes is not None else [int(a * b) for a, b in zip(x.shape[2:], scales[2:], strict=True)]
    )
    if mode == b"nearest":
        return functional.interpolate(x, wanted)
    corners = attributes.get("coordinate_transformation_mode") == b"align_corners"
    return functional.interpolate(
        x, wanted, mode=("linear", "bilinear", "trilinear")[x.ndim - 3], align_corners=corners
    )


def _attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Any = None, *, is_causal: int = 0, scale: float | None = None, **heads: int
) -> Tensor:
    flat = q.ndim == 3
    if flat:
        counts = heads["q_num_heads"], heads["kv_num_heads"], heads["kv_num_heads"]
        q, k, v = (x.unflatten(2, (count, -1)).transpose(1, 2) for x, count in zip((q, k, v), counts, strict=True))
    result = functional.scaled_dot_product_attention(
        q, k, v, mask, is_causal=bool(is_causal), scale=scale, enable_gqa=True
    )
    return result.transpose(1, 2).flatten(2) if flat else result


def _constant_of_shape(shape: Tensor, *, value: Any = None) -> Tensor:
    fill = np.zeros((), np.float32) if value is None else onnx.numpy_helper.to_array(value).reshape(())
    return torch.tensor(fill, device=shape.device).expand(_ints(shape))


def _variadic(combine: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda *values: functools.reduce(combine, values)


_SAME_NAME = (
    "Add Sub Mul Pow Neg Abs Exp Log Sqrt Erf Tanh Sigmoid Sin Cos Reciprocal Relu MatMul Where IsNaN Floor Ceil"
)

OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name.lower()) for name in _SAME_NAME.split()},
    "Div": _divide,
    "Mod": lambda a, b, fmod=0: torch.fmod(a, b) if fmod else a % b,
    "Sum": _variadic(torch.add),
    "Max": _variadic(torch.maximum),
    "Min": _variadic(torch.minimum),
    "Equal": torch.eq,
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "Less": torch.lt,
    "LessOrEqual": torch.le,
    "And": torch.logical_and,
    "Or": torch.logical_or,
    "Not": torch.logical_not,
    "Identity": lambda x: x,
    "Dropout": lambda x, *_, **__: x,
    "Cast": lambda x, to, **_: x.to(_TYPES[to]),
    "CastLike": lambda x, other, **_: x.to(other.dtype),
    "Clip": lambda x, low=None, high=None: x if low is None and high is None else x.clamp(low, high),
    "Gelu": lambda x, approximate=b"none": functional.gelu(x, approximate=approximate.decode()),
    "LeakyRelu": lambda x, alpha=0.01: functional.leaky_relu(x, alpha),
    "PRelu": lambda x, slope: torch.where(x < 0, x * slope, x),
    "Elu": lambda x, alpha=1.0: functional.elu(x, alpha),
    "Softplus": functional.softplus,
    "Mish": functional.mish,
    "Swish": lambda x, alpha=1.0: x * torch.sigmoid(alpha * x),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: (alpha * x + beta).clamp(0, 1),
    "HardSwish": functional.hardswish,
    "Softmax": lambda x, axis=-1: x.softmax(axis),
    "LogSoftmax": lambda x, axis=-1: x.log_softmax(axis),
    "Gemm": _gemm,
    "Einsum": lambda *values, equation: torch.einsum(equation.decode(), *values),
    "Attention": _attention,
    "Conv": _conv,
    "MaxPool": _max_pool,
    "AveragePool": _average_pool,
    "GlobalAveragePool": lambda x: x.mean(list(range(2, x.ndim)), keepdim=True),
    "GlobalMaxPool": lambda x: x.amax(list(range(2, x.ndim)), keepdim=True),
    "Resize": _resize,
    "BatchNormalization": _batch_norm,
    "InstanceNormalization": lambda x, scale, bias, epsilon=1e-5: functional.instance_norm(
        x, weight=scale, bias=bias, eps=epsilon
    ),
    "LayerNormalization": _layer_norm,
    "RMSNormalization": _rms_norm,
    "LpNormalization": lambda x, axis=-1, p=2: functional.normalize(x, p, axis),
    "ReduceSum": _reduction(torch.sum),
    "ReduceMean": _reduction(torch.mean),
    "ReduceMax": _reduction(torch.amax),
    "ReduceMin": _reduction(torch.amin),
    "ReduceProd": lambda x, axes=None, keepdims=1: x.prod(0, keepdim=bool(keepdims)),
    "ReduceL2": _reduction(torch.linalg.vector_norm),
    "CumSum": lambda x, axis: x.cumsum(int(axis)),
    "Shape": lambda x, start=0, end=None: torch.tensor(x.shape[start:end], dtype=torch.int64, device=x.device),
    "Size": lambda x: torch.tensor(x.numel(), device=x.device),
    "Range": lambda start, end, step: torch.arange(
        start.item(), end.item(), step.item(), dtype=start.dtype, device=start.device
    ),
    "ConstantOfShape": _constant_of_shape,
    "Reshape": _reshape,
    "Flatten": lambda x, axis=1: x.reshape(math.prod(x.shape[:axis]), -1),
    "Squeeze": lambda x, axes=None: x.squeeze() if axes is None else x.squeeze(_ints(axes)),
    "Unsqueeze": _unsqueeze,
    "Transpose": lambda x, perm=None: x.permute(perm or list(range(x.ndim))[::-1]),
    "Expand": lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, tuple(_ints(shape)))),
    "Tile": lambda x, repeats: x.repeat(_ints(repeats)),
    "Concat": lambda *values, axis: torch.cat(values, axis),
    "Split": _split,
    "Slice": _slice,
    "Pad": _pad,
    "Gather": _gather,
    "GatherElements": lambda x, indices, axis=0: x.gather(axis, indices % x.shape[axis]),
    "Trilu": lambda x, k=0, upper=1: x.triu(int(k)) if upper else x.tril(int(k)),
}
