"""The timed models as one would write them in PyTorch, with fused projections and its own attention kernel."""

import numpy as np
import torch
from torch import nn

from . import networks


def _linear(*parts: networks.Dense) -> nn.Linear:
    weight, bias = (torch.from_numpy(np.concatenate(arrays)) for arrays in zip(*parts, strict=True))
    layer = nn.Linear(weight.shape[1], weight.shape[0], device="meta")
    layer.weight, layer.bias = nn.Parameter(weight), nn.Parameter(bias)
    return layer


class _EncoderLayer(nn.Module):
    def __init__(self, parts: list[networks.Dense], width: int) -> None:
        super().__init__()
        self.heads, self.output = _linear(*parts[:3]), _linear(parts[3])
        self.feed_forward = nn.Sequential(_linear(parts[4]), nn.GELU(), _linear(parts[5]))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))

    def forward(self, x: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        heads = self.heads(x).unflatten(2, (3, -1, networks.HEAD_SIZE)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(*heads, attn_mask=mask)
        x = self.norms[0](x + self.output(attended.transpose(1, 2).flatten(2)))
        return self.norms[1](x + self.feed_forward(x))


class Encoder(nn.Module):
    def __init__(self, pattern: str, width: int, layers: int) -> None:
        super().__init__()
        self.words, self.positions = (nn.Parameter(torch.from_numpy(table)) for table in networks.embeddings(width))
        self.norm = nn.LayerNorm(width)
        self.layers = nn.ModuleList(
            _EncoderLayer(each, width) for each in networks.encoder_layers(pattern, width, layers)
        )

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        x = self.norm(self.words[ids] + self.positions[: ids.shape[1]])
        bias = (1 - mask[:, None, None].to(x.dtype)) * torch.finfo(x.dtype).min
        for layer in self.layers:
            x = layer(x, bias)
        return x


def stack(pattern: str, width: int, layers: int) -> nn.Module:
    pairs = ((_linear(each), nn.ReLU()) for each in networks.stack_layers(pattern, width, layers))
    return nn.Sequential(*(part for pair in pairs for part in pair))


NETWORKS = {"encoder": Encoder, "stack": stack}
