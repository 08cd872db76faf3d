"""A network's weights, biases and norms as parameters that keep their zeros."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsec.tools.compression.distilling.program import Program
from sparsec.tools.compression.network import Network
from sparsec.tools.pruning.tracing import stored
from sparsec.verify.reference import Feeds

_VECTOR_READERS = ("Add", "Mul", "Gemm", "Conv", "LayerNormalization", "RMSNormalization", "BatchNormalization")
_MOST_VECTOR_SCALE = 0.1
_LARGEST_GRADIENT = 2.0  # beside the usual length


class Student:
    """Each tensor is a parameter times a fixed scale, so that one rate suits outputs of any size, and zeros stay."""

    def __init__(self, network: Network, program: Program) -> None:
        self._network, self._program, source = network, program, network.source
        scales: dict[str, Any] = {}
        for site in network.sites:
            matrix = site.weight.matrix(source)
            kept = matrix != 0
            # As if the row were dense, since its few weights are the large ones.
            rows = np.sqrt(np.square(matrix).sum(axis=1) / np.sqrt(np.maximum(kept.sum(axis=1), 1) * matrix.shape[1]))
            scales[site.weight.view.tensor] = site.tensor_from(
                source, kept * np.sqrt(rows * rows.mean() + 1e-24)[:, None]
            )
        for node in source.nodes:
            for name in node.input if node.op_type in _VECTOR_READERS else ():
                if name in program.constants and name not in scales:
                    vector = stored(source, name)
                    if (
                        vector.dtype == np.float32
                        and vector.size > 1
                        and vector.size in vector.shape
                        and np.isfinite(vector).all()
                    ):
                        scales[name] = np.float32(
                            np.clip(np.sqrt(np.mean(np.square(vector))), 0.01, _MOST_VECTOR_SCALE)
                        )
        self._scales = {name: program.tensor(scale) for name, scale in scales.items() if name in program.constants}
        self._parameters = {
            name: (program.constants.pop(name) / scale).nan_to_num_(0).requires_grad_()
            for name, scale in self._scales.items()
        }
        self._optimiser = torch.optim.Adam(self._parameters.values(), betas=(0.9, 0.98), eps=1e-12, fused=True)
        self._usual = 0.0

    def run(self, feeds: Feeds) -> dict[str, Tensor]:
        return self._program.run(feeds, self._tensors())

    def step(self, rate: float) -> None:
        gradients = [each.grad for each in self._parameters.values() if each.grad is not None]
        length = float(torch.nn.utils.get_total_norm(gradients))
        if np.isfinite(length):
            most = _LARGEST_GRADIENT * (self._usual or length)
            if length > most:
                torch.nn.utils.clip_grad_norm_(self._parameters.values(), most)
            self._usual = 0.9 * (self._usual or length) + 0.1 * min(length, most)
            self._optimiser.param_groups[0]["lr"] = rate
            self._optimiser.step()
        self._optimiser.zero_grad()

    def network(self) -> Network:
        return self._network.with_tensors({name: each.detach().cpu().numpy() for name, each in self._tensors().items()})

    def _tensors(self) -> dict[str, Tensor]:
        return {name: parameter * self._scales[name] for name, parameter in self._parameters.items()}
