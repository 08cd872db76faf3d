"""Single convolutions and pools of unusual shapes beside onnxruntime: `python benchmarks/windows.py`."""

import argparse
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from harness import Table, compare
from onnx import helper, numpy_helper

import sparsec

DENSE_TARGET, SPARSE_TARGET = 0.9, 1.5
_DOUBLING = {"strides": [2, 2], "pads": [1] * 4}


def single(operator: str, image: tuple[int, ...], weight: np.ndarray | None, **attributes: Any) -> onnx.ModelProto:
    weights = [] if weight is None else [numpy_helper.from_array(weight, "w")]
    node = helper.make_node(operator, ["x", *(tensor.name for tensor in weights)], ["y"], **attributes)
    x, y = (helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, s) for n, s in (("x", image), ("y", None)))
    graph = helper.make_graph([node], "single", [x], [y], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=10)


def cases() -> Iterator[tuple[str, tuple[int, ...], onnx.ModelProto, float]]:
    rng = np.random.default_rng(0)
    for name, operator, image, taps, stride, pad, more in (
        ("pool wider than the image", "AveragePool", (1, 1280, 7, 7), 1280, 1280, 0, {"ceil_mode": 1}),
        ("MaxPool 5×5", "MaxPool", (1, 256, 20, 20), 5, 1, 2, {}),
        ("MaxPool 9×9", "MaxPool", (1, 256, 20, 20), 9, 1, 4, {}),
        ("MaxPool 13×13", "MaxPool", (1, 256, 20, 20), 13, 1, 6, {}),
        ("AveragePool 15×15 by 15", "AveragePool", (1, 256, 60, 60), 15, 15, 0, {}),
        ("MaxPool 2×2×2", "MaxPool", (1, 32, 16, 56, 56), 2, 2, 0, {}),
        ("MaxPool 3×3×3", "MaxPool", (1, 64, 8, 28, 28), 3, 1, 1, {}),
    ):
        rank = len(image) - 2
        window = {"kernel_shape": [taps] * rank, "strides": [stride] * rank, "pads": [pad] * 2 * rank}
        yield name, image, single(operator, image, None, **window, **more), DENSE_TARGET
    for name, operator, image, shape, attributes in (
        ("3×3×3", "Conv", (1, 32, 16, 24, 24), (16, 32, 3, 3, 3), {"pads": [1] * 6}),
        ("3×1×1", "Conv", (1, 144, 8, 28, 28), (64, 144, 3, 1, 1), {"pads": [1, 0, 0] * 2}),
        ("depthwise 3×3×3", "Conv", (1, 54, 8, 28, 28), (54, 1, 3, 3, 3), {"pads": [1] * 6, "group": 54}),
        ("video patches", "Conv", (1, 3, 4, 112, 112), (384, 3, 2, 16, 16), {"strides": [2, 16, 16]}),
        ("dilation 12", "Conv", (1, 256, 65, 65), (64, 256, 3, 3), {"pads": [12] * 4, "dilations": [12] * 2}),
        ("dilation 36", "Conv", (1, 256, 65, 65), (64, 256, 3, 3), {"pads": [36] * 4, "dilations": [36] * 2}),
        ("transposed 4×4", "ConvTranspose", (1, 128, 32, 32), (128, 64, 4, 4), {"strides": [2, 2], "pads": [1] * 4}),
        ("transposed 2×2", "ConvTranspose", (1, 128, 64, 64), (128, 64, 2, 2), {"strides": [2, 2]}),
        ("transposed 16 by 8", "ConvTranspose", (1, 256, 400), (256, 128, 16), {"strides": [8], "pads": [4, 4]}),
        ("transposed, 4 groups", "ConvTranspose", (1, 128, 32, 32), (128, 32, 4, 4), {"group": 4, **_DOUBLING}),
        ("transposed depthwise", "ConvTranspose", (1, 64, 32, 32), (64, 1, 4, 4), {"group": 64, **_DOUBLING}),
        ("transposed 64×64 by 32", "ConvTranspose", (1, 21, 8, 8), (21, 21, 64, 64), {"strides": [32, 32]}),
        ("transposed 1024 by 256", "ConvTranspose", (1, 128, 200), (128, 1, 1024), {"strides": [256]}),
    ):
        for zeros in (0.0, 0.9):
            weight = rng.standard_normal(shape, np.float32) * (rng.random(shape) >= zeros)
            model = single(operator, image, weight, **attributes)
            yield f"{name}, {zeros:.0%} zeros", image, model, SPARSE_TARGET if zeros else DENSE_TARGET


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a part of the names of the cases to run")
    parser.add_argument("--seconds", type=float, default=1.0, help="for each case")
    arguments, table = parser.parse_args(), Table()
    for name, image, model, target in cases():
        if arguments.only in name:
            feed = {"x": np.random.default_rng(0).standard_normal(image, np.float32)}
            table.add(name, compare(model, sparsec.compile(model, threads=1), feed, 1, arguments.seconds), target)


if __name__ == "__main__":
    main()
