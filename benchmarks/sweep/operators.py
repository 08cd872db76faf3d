"""Single operators at the sizes that real models give them."""

from collections.abc import Callable

import torch
from torch import nn
from torch.nn import functional as F
from transformers.models.llama4 import modeling_llama4

_PICTURE, _MAP, _TOKENS, _SCORES = (1, 64, 112, 112), (1, 256, 28, 28), (1, 128, 768), (1, 12, 256, 256)


def llama4_experts() -> nn.Module:
    """One of eight for each token, and a shared one. PyTorch cannot export the whole model's complex numbers."""
    config = modeling_llama4.Llama4TextConfig(hidden_size=768, intermediate_size=1024, num_local_experts=8)
    mixture = modeling_llama4.Llama4TextMoe(config)
    for parameter in mixture.parameters():
        nn.init.normal_(parameter, std=0.03)
    return mixture


# Each makes a module or a function, and lists its inputs' shapes.
OPERATORS: dict[str, tuple] = {
    "linear-128-rows": (lambda: nn.Linear(768, 3072), _TOKENS),
    "linear-1-row": (lambda: nn.Linear(2048, 8192), (1, 2048)),
    "conv-1x1": (lambda: nn.Conv2d(256, 512, 1), _MAP),
    "conv-3x3": (lambda: nn.Conv2d(256, 256, 3, padding=1), _MAP),
    "conv-3x3-stride-2": (lambda: nn.Conv2d(64, 128, 3, 2, 1), _PICTURE),
    "conv-3x3-dilated": (lambda: nn.Conv2d(256, 256, 3, padding=12, dilation=12), _MAP),
    "conv-3x3-grouped": (lambda: nn.Conv2d(256, 256, 3, padding=1, groups=32), _MAP),
    "conv-7x7-depthwise": (lambda: nn.Conv2d(256, 256, 7, padding=3, groups=256), _MAP),
    "conv-7x7-stem": (lambda: nn.Conv2d(3, 64, 7, 2, 3), (1, 3, 224, 224)),
    "conv-patches": (lambda: nn.Conv2d(3, 768, 16, 16), (1, 3, 224, 224)),
    "conv-1d": (lambda: nn.Conv1d(256, 256, 7, padding=9, dilation=3), (1, 256, 1000)),
    "conv-3d": (lambda: nn.Conv3d(64, 64, 3, padding=1), (1, 64, 8, 28, 28)),
    "conv-transposed": (lambda: nn.ConvTranspose2d(256, 128, 4, 2, 1), _MAP),
    "conv-transposed-1d": (lambda: nn.ConvTranspose1d(256, 128, 16, 8, 4), (1, 256, 500)),
    "lstm": (lambda: nn.LSTM(256, 256), (100, 1, 256)),
    "gru": (lambda: nn.GRU(256, 256), (100, 8, 256)),
    "experts": (llama4_experts, _TOKENS),
    "matmul-batched": (lambda: torch.matmul, (12, 256, 64), (12, 64, 256)),
    "matmul-batched-vector": (lambda: torch.matmul, (32, 512, 512), (32, 512, 1)),
    "attention": (lambda: F.scaled_dot_product_attention, *[(1, 12, 256, 64)] * 3),
    "softmax": (lambda: nn.Softmax(-1), _SCORES),
    "softmax-channels": (lambda: nn.Softmax(1), _PICTURE),
    "log-softmax": (lambda: nn.LogSoftmax(-1), (32, 32000)),
    "layer-norm": (lambda: nn.LayerNorm(768), (8, 128, 768)),
    "group-norm": (lambda: nn.GroupNorm(32, 64), _PICTURE),
    "instance-norm": (lambda: nn.InstanceNorm2d(64, affine=True), _PICTURE),
    "batch-norm": (lambda: nn.BatchNorm2d(64), _PICTURE),
    "gelu": (nn.GELU, (1, 128, 3072)),
    "mish": (nn.Mish, _PICTURE),
    "add-broadcast": (lambda: torch.add, _PICTURE, (1, 64, 1, 1)),
    "max-pool-3": (lambda: nn.MaxPool2d(3, 2, 1), _PICTURE),
    "max-pool-13": (lambda: nn.MaxPool2d(13, 1, 6), _MAP),
    "average-pool-3": (lambda: nn.AvgPool2d(3, 1, 1), _MAP),
    "global-pool": (lambda: nn.AdaptiveAvgPool2d(1), _PICTURE),
    "resize-nearest": (lambda: nn.Upsample(scale_factor=2), _MAP),
    "resize-linear": (lambda: nn.Upsample(scale_factor=2, mode="bilinear"), _MAP),
    "resize-cubic": (lambda: nn.Upsample(size=(224, 224), mode="bicubic"), (1, 3, 480, 640)),
    "grid-sample": (lambda: lambda x, grid: F.grid_sample(x, grid / 3, align_corners=False), _MAP, (1, 28, 28, 2)),
    "pixel-shuffle": (lambda: nn.PixelShuffle(2), _PICTURE),
    "pad-reflect": (lambda: nn.ReflectionPad2d(3), _PICTURE),
    "transpose-channels-last": (lambda: lambda x: x.permute(0, 2, 3, 1), _PICTURE),
    "transpose-matrix": (lambda: lambda x: x.transpose(1, 2), (1, 1500, 384)),
    "concat": (lambda: lambda x, y: torch.cat([x, y], 1), _MAP, _MAP),
    "slice-strided": (lambda: lambda x: x[..., ::2, ::2], _PICTURE),
    "mean-of-tokens": (lambda: lambda x: x.mean(1), (8, 128, 768)),
    "arg-max": (lambda: lambda x: x.argmax(-1), (32, 32000)),
    "arg-max-channels": (lambda: lambda x: x.argmax(1), _PICTURE),
    "top-k": (lambda: lambda x: x.topk(50), (8, 50000)),
    "cumulative-sum": (lambda: lambda x: x.cumsum(-1), (64, 8192)),
}


class Function(nn.Module):
    def __init__(self, function: Callable) -> None:
        super().__init__()
        self.function = function

    def forward(self, *tensors: torch.Tensor) -> object:
        return self.function(*tensors)


def operator(name: str) -> tuple[nn.Module, tuple[torch.Tensor, ...]]:
    make, *shapes = OPERATORS[name]
    return Function(make()).eval(), tuple(map(torch.randn, shapes))
