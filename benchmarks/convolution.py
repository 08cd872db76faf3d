"""Convolutional networks beside onnxruntime: `python benchmarks/convolution.py`.

Models that the folder lacks are first made by models/make.py, which needs `pip install ".[models]"`.
"""

import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from harness import Table, compare, model_arguments, model_file
from onnx import numpy_helper

import sparsec

SIDE = 224


@dataclass(frozen=True)
class Case:
    model: str
    zeros: int
    target: float | None
    threads: int = 1
    batch: int = 1
    side: int = SIDE  # for any other, the image size is dynamic
    halved: bool = False
    precision: int = 32

    def __str__(self) -> str:
        notes = [self.model, "half the filters" if self.halved else f"{self.zeros}%" if self.zeros else "dense"]
        notes += [f"{self.threads} threads"] * (self.threads > 1) + [f"batch {self.batch}"] * (self.batch > 1)
        notes += [f"precision={self.precision}"] * (self.precision != 32)
        return ", ".join(notes + [f"dynamic, {self.side}×{self.side}"] * (self.side != SIDE))


CASES = [
    Case("resnet50", 90, 4.0),
    Case("resnet50", 90, None, precision=16),
    Case("resnet50", 90, 3.0, threads=2),
    Case("resnet50", 90, 3.0, batch=8),
    Case("resnet50", 90, None, side=300),
    Case("resnet50", 80, 2.0),
    Case("resnet50", 70, None),
    Case("resnet50", 70, None, precision=16),
    Case("resnet50", 0, 1.1),
    Case("resnet50", 0, None, halved=True),
    Case("resnet18", 90, 3.0),
    Case("resnet18", 0, None),
    Case("mobilenet-v2-random", 90, 2.2),
    Case("mobilenet-v2-random", 0, None),
]


def model_of(case: Case, folder: Path) -> onnx.ModelProto:
    model = onnx.load(model_file(case.model, case.zeros, folder))
    if case.side != SIDE:
        del model.graph.value_info[:]
        for size, name in zip(model.graph.input[0].type.tensor_type.shape.dim[2:], ("height", "width"), strict=True):
            size.dim_param = name
    if case.halved:
        zero_half_the_filters(model)
    return model


def zero_half_the_filters(model: onnx.ModelProto) -> None:
    """The smallest of each convolution but the first. Their biases stay."""
    weights = {node.input[1] for node in [node for node in model.graph.node if node.op_type == "Conv"][1:]}
    for tensor in model.graph.initializer:
        if tensor.name in weights:
            weight = numpy_helper.to_array(tensor).copy()
            weight[np.argsort(np.abs(weight).sum(axis=(1, 2, 3)))[: len(weight) // 2]] = 0
            tensor.CopyFrom(numpy_helper.from_array(weight, tensor.name))


def main() -> None:
    arguments = model_arguments(__doc__)
    table = Table()
    for case in CASES:
        if arguments.only in str(case):
            model, start = model_of(case, arguments.folder), time.perf_counter()
            module = sparsec.compile(model, arch=arguments.arch, threads=case.threads, precision=case.precision)
            print(f"compiled and verified in {time.perf_counter() - start:.0f} s", file=sys.stderr)
            pixels = np.random.default_rng(0).standard_normal((case.batch, 3, case.side, case.side), np.float32)
            feed = {module.get_inputs()[0].name: pixels}
            table.add(str(case), compare(model, module, feed, case.threads, arguments.seconds), case.target)


if __name__ == "__main__":
    main()
