"""LSTM, GRU and Resize beside onnxruntime, on one thread: `python benchmarks/recurrent_and_resize.py`."""

import argparse

import numpy as np
import onnx
from harness import Table, compare
from onnx import TensorProto, helper, numpy_helper

import sparsec

RNG = np.random.default_rng(0)


def single_node(kind: str, shape: list, constants: list[np.ndarray | None], **attributes: object) -> onnx.ModelProto:
    names = ["" if array is None else f"c{number}" for number, array in enumerate(constants)]
    stored = [numpy_helper.from_array(np.float32(x), name) for name, x in zip(names, constants, strict=True) if name]
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, own) for name, own in (("x", shape), ("y", None)))
    graph = helper.make_graph([helper.make_node(kind, ["x", *names], ["y"], **attributes)], kind, [x], [y], stored)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=10)


def recurrent(kind: str, size: int, zeros: float) -> onnx.ModelProto:
    rows = size * (4 if kind == "LSTM" else 3)
    weights = RNG.standard_normal((2, 1, rows, size)) * (RNG.random((2, 1, rows, size)) >= zeros)
    constants = [*(weights / (size * (1 - zeros)) ** 0.5), RNG.standard_normal((1, 2 * rows)) / 10]
    as_pytorch = {"linear_before_reset": 1} if kind == "GRU" else {}
    return single_node(kind, ["steps", "batch", size], constants, hidden_size=size, **as_pytorch)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=2.0, help="to time each case for")
    seconds = parser.parse_args().seconds
    image, doubling = [1, 64, 56, 56], [None, np.array([1, 1, 2, 2])]
    cases = {
        "LSTM of 512, 90% zeros, 64 steps × 1": (recurrent("LSTM", 512, 0.9), [64, 1, 512]),
        "LSTM of 512, 90% zeros, 32 steps × 32": (recurrent("LSTM", 512, 0.9), [32, 32, 512]),
        "LSTM of 256, dense, 64 steps × 1": (recurrent("LSTM", 256, 0), [64, 1, 256]),
        "GRU of 512, 90% zeros, 64 steps × 1": (recurrent("GRU", 512, 0.9), [64, 1, 512]),
        "Resize of 64×56×56 by 2, nearest": (
            single_node(
                "Resize",
                image,
                doubling,
                mode="nearest",
                nearest_mode="floor",
                coordinate_transformation_mode="asymmetric",
            ),
            image,
        ),
        "Resize of 64×56×56 by 2, linear": (single_node("Resize", image, doubling, mode="linear"), image),
    }
    table = Table()
    for name, (model, shape) in cases.items():
        feed = {"x": RNG.standard_normal(shape, np.float32)}
        table.add(name, compare(model, sparsec.compile(model, threads=1), feed, seconds=seconds))


if __name__ == "__main__":
    main()
