"""Train a classifier with gradual magnitude pruning, and write digits.onnx beside this file."""

import itertools
from pathlib import Path

import torch
from data import digits
from torch import nn
from torch.nn.utils import prune

WIDTHS = (64, 512, 512, 256)
SPARSITIES = (0.8, 0.95, 0.95)  # of the hidden layers; the small output layer stays dense
EPOCHS = 60
PRUNING_EPOCHS = range(5, 40)
BATCH = 64


def build() -> nn.Sequential:
    hidden = [(nn.Linear(a, b), nn.ReLU(), nn.LayerNorm(b)) for a, b in itertools.pairwise(WIDTHS)]
    return nn.Sequential(*itertools.chain(*hidden), nn.Linear(WIDTHS[-1], 10))


def prune_to(layer: nn.Linear, sparsity: float) -> None:
    zeros = int((layer.weight == 0).sum())
    prune.l1_unstructured(layer, "weight", amount=max(round(sparsity * layer.weight.numel()) - zeros, 0))


def train(model: nn.Sequential) -> None:
    pixels, labels = map(torch.from_numpy, digits(held_out=False))
    hidden = [layer for layer in model if isinstance(layer, nn.Linear)][:-1]
    optimiser = torch.optim.AdamW(model.parameters(), lr=2e-3, weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, EPOCHS)
    for epoch in range(EPOCHS):
        if epoch in PRUNING_EPOCHS:
            done = (PRUNING_EPOCHS.index(epoch) + 1) / len(PRUNING_EPOCHS)
            for layer, final in zip(hidden, SPARSITIES, strict=True):
                prune_to(layer, final * (1 - (1 - done) ** 3))  # quickly at first, while there is most to spare
        for batch in torch.randperm(len(labels)).split(BATCH):
            noisy = pixels[batch] + 0.15 * torch.randn(len(batch), WIDTHS[0])
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(noisy), labels[batch]).backward()
            optimiser.step()
        schedule.step()
    for layer in hidden:
        prune.remove(layer, "weight")


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = build()
    train(model)
    pixels, labels = map(torch.from_numpy, digits(held_out=True))
    print(f"held-out accuracy: {(model.eval()(pixels).argmax(1) == labels).float().mean():.1%}")
    torch.onnx.export(
        model,
        (pixels,),
        str(Path(__file__).with_name("digits.onnx")),
        input_names=["pixels"],
        output_names=["logits"],
        dynamic_axes={"pixels": {0: "batch"}, "logits": {0: "batch"}},
        opset_version=18,
        dynamo=False,
    )


if __name__ == "__main__":
    main()
