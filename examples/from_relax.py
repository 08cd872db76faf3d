"""Bring a pruned PyTorch model in through TVM's own frontend, with no ONNX file: python examples/from_relax.py"""

import torch
from torch.nn.utils import prune
from tvm.relax.frontend.torch import from_exported_program

import sparsec


def main() -> None:
    model = torch.nn.Sequential(torch.nn.Linear(256, 1024), torch.nn.ReLU(), torch.nn.Linear(1024, 256)).eval()
    for layer in (model[0], model[2]):
        prune.remove(prune.l1_unstructured(layer, "weight", amount=0.9), "weight")
    x = torch.randn(64, 256)

    module = sparsec.compile(from_exported_program(torch.export.export(model, (x,))))

    for layer in module.layers:
        print(layer.name, layer.format, layer.fused, layer.reason)
    (y,) = module.run(None, {module.get_inputs()[0].name: x.numpy()})
    print("largest difference from PyTorch:", abs(y - model(x).detach().numpy()).max())


if __name__ == "__main__":
    main()
