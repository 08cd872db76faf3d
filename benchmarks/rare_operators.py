"""Operators that the sweep cannot export, or at awkward sizes: `python benchmarks/rare_operators.py`."""

import argparse
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from harness import Feed, Table, compare
from onnx import helper, numpy_helper

import sparsec

TARGET = 0.9
_OUTPUTS = {"TopK": ("float32", "int64"), "Unique": (None, "int64", "int64", "int64")}  # None is the input's type


def single(
    operator: str, *arrays: np.ndarray, constant: list[int] | None = None, dynamic: bool = False, **attributes: Any
) -> tuple[onnx.ModelProto, Feed]:
    def port(name: str, dtype: Any, shape: Any) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)

    feed = {f"x{number}": array for number, array in enumerate(arrays)}
    inputs = [port(name, x.dtype, [None] * x.ndim if dynamic else x.shape) for name, x in feed.items()]
    outputs = [port(f"y{n}", own or arrays[0].dtype, None) for n, own in enumerate(_OUTPUTS.get(operator, [None]))]
    constants = [] if constant is None else [numpy_helper.from_array(np.array(constant), "constant")]
    names = [*feed, *(tensor.name for tensor in constants)]
    node = helper.make_node(operator, names, [output.name for output in outputs], **attributes)
    graph = helper.make_graph([node], "single", inputs, outputs, constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=10), feed


def cases() -> Iterator[tuple[str, tuple[onnx.ModelProto, Feed]]]:
    rng = np.random.default_rng(0)

    def normal(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape, np.float32)

    for mode in ("reflect", "edge", "wrap"):
        pads = [0, 0, 3, 3] * 2
        case = single("Pad", normal(1, 64, 64, 64), constant=pads, dynamic=True, mode=mode)
        yield f"Pad by 3 of dynamic 64×64×64, {mode}", case
    for rows, length, kept in ((512, 8, 2), (512, 64, 8), (64, 1000, 1000)):
        yield f"TopK {kept} of {rows}×{length}", single("TopK", normal(rows, length), constant=[kept])
    yield "MatMul of 16×64×64 by vectors", single("MatMul", normal(16, 64, 64), normal(16, 64, 1))
    yield "MatMul of a vector by 4096×4096", single("MatMul", normal(1, 4096), normal(4096, 4096))
    for rows, length in ((1, 4096), (64, 512), (64, 400), (1, 16000)):
        yield f"DFT of dynamic {rows}×{length}", single("DFT", normal(rows, length, 1), dynamic=True)
    for values in (10, 1000):
        yield f"Unique of 100,000 integers below {values}", single("Unique", rng.integers(values, size=100_000))
    yield "Unique of 10,000 floats", single("Unique", normal(10_000))
    for count, side in ((1, 64), (1, 256), (1000, 3)):
        matrices = np.eye(side, dtype=np.float32) + normal(count, side, side) / side
        yield f"Det of {count}×{side}×{side}", single("Det", matrices[:, rng.permutation(side)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a part of the names of the cases to run")
    parser.add_argument("--seconds", type=float, default=1.0, help="for each case")
    arguments, table = parser.parse_args(), Table()
    for name, (model, feed) in cases():
        if arguments.only in name:
            table.add(name, compare(model, sparsec.compile(model, threads=1), feed, 1, arguments.seconds), TARGET)


if __name__ == "__main__":
    main()
