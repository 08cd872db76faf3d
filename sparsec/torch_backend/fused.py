"""The operators that torch.nn's transformer layers call in evaluation mode, which ONNX lacks, written out."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_KEY_PADDING = 1  # the type of a [batch, keys] mask; the others broadcast as they are


class WithoutFusedLayers(TorchFunctionMode):
    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if function is torch._transformer_encoder_layer_fwd:
            function = _encoder_layer
        elif function is torch._native_multi_head_attention:
            function = _attention
        return function(*args, **kwargs or {})


def _attention(
    query: Tensor, key: Tensor, value: Tensor, width: int, heads: int, weight: Tensor, bias: Tensor, *rest: Any
) -> tuple[Tensor, Tensor | None]:
    output_weight, output_bias, mask, with_weights, averaged, mask_type = rest
    parts = [slice(start, start + width) for start in range(0, 3 * width, width)]
    query, key, value = (
        functional.linear(x, weight[part], bias[part]).reshape(x.size(0), -1, heads, width // heads).transpose(1, 2)
        for x, part in zip((query, key, value), parts, strict=True)
    )
    scores = query @ key.transpose(2, 3) * (width // heads) ** -0.5
    if mask is not None:
        scores = scores.masked_fill((mask[:, None, None] if mask_type == _KEY_PADDING else mask).bool(), -torch.inf)
    weights = scores.softmax(-1)
    attended = (weights @ value).transpose(1, 2).reshape(query.size(0), -1, width)
    shown = (weights.mean(1) if averaged else weights) if with_weights else None
    return functional.linear(attended, output_weight, output_bias), shown


def _encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    projections, (gelu, norm_first, epsilon), (mask, mask_type) = rest[:4], rest[4:7], rest[15:]
    first_norm, second_norm, up, down = (rest[at : at + 2] for at in range(7, 15, 2))

    def attend(x: Tensor) -> Tensor:
        return _attention(x, x, x, width, heads, *projections, mask, False, False, mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        return functional.linear((functional.gelu if gelu else functional.relu)(functional.linear(x, *up)), *down)

    for block, (scale, shift) in ((attend, first_norm), (feed_forward, second_norm)):
        if norm_first:
            x = x + block(functional.layer_norm(x, (width,), scale, shift, epsilon))
        else:
            x = functional.layer_norm(x + block(x), (width,), scale, shift, epsilon)
    return x
