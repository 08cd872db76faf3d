"""Eight pruned 4096x4096 layers of 4-bit weights, beside the same layers with no zeros."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from harness import machine
from onnx import helper, numpy_helper

import sparsec
from sparsec.tools.timing import time_interleaved

LAYERS, FEATURES = 8, 4096


def model(zeros: int, block: int, level: int) -> onnx.ModelProto:
    """The zeros, a percentage, are scattered at random."""
    random, nodes, constants = np.random.default_rng(0), [], []
    shape = (FEATURES, FEATURES // block, block)
    settings = {"N": FEATURES, "K": FEATURES, "bits": 4, "block_size": block, "accuracy_level": level}
    for layer in range(LAYERS):
        stored = random.integers(15, size=shape, dtype=np.uint8)
        stored += stored >= 8
        stored[random.integers(100, size=shape, dtype=np.uint8) < zeros] = 8
        scales = random.uniform(0.5, 1.5, shape[:2]) / (20 * FEATURES * (1 - zeros / 100)) ** 0.5
        arrays = {f"weight{layer}": stored[..., 0::2] | stored[..., 1::2] << 4, f"scales{layer}": scales.astype("f")}
        constants += [numpy_helper.from_array(array, name) for name, array in arrays.items()]
        ends = [f"x{layer}", *arrays], [f"x{layer + 1}"]
        nodes.append(helper.make_node("MatMulNBits", *ends, f"layer{layer}", domain="com.microsoft", **settings))
    ports = ([helper.make_tensor_value_info(f"x{at}", 1, ["tokens", FEATURES])] for at in (0, LAYERS))
    opsets = [helper.make_opsetid("", 20), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(helper.make_graph(nodes, "layers", *ports, constants), opset_imports=opsets, ir_version=10)


def module_of(folder: Path, zeros: int, block: int, level: int) -> sparsec.Module:
    path = folder / f"int4-{zeros}-{block}-{level}.sparsec"
    if not path.exists():
        sparsec.compile(model(zeros, block, level)).save(path)
    return sparsec.load(path)


def report(folder: Path, arguments: argparse.Namespace) -> None:
    modules = {
        str(zeros): module_of(folder, zeros, arguments.block, arguments.level) for zeros in (0, *arguments.zeros)
    }
    print(f"{machine()}\n\n| threads | tokens | zeros | format | bytes | ms | speed-up |\n|{' ---: |' * 7}")
    for threads in arguments.threads:
        for tokens in arguments.tokens:
            feed = {"x0": np.random.default_rng(1).standard_normal((tokens, FEATURES), np.float32)}
            calls = {zeros: partial(own.with_threads(threads).run, None, feed) for zeros, own in modules.items()}
            times = {zeros: timing.median for zeros, timing in time_interleaved(calls, arguments.seconds).items()}
            for zeros, own in modules.items():
                size, speed = own.nbytes / modules["0"].nbytes, times["0"] / times[zeros]
                figures = f"{size:.2f} | {1e3 * times[zeros]:.3g} | {speed:.2f}"
                print(f"| {threads} | {tokens} | {zeros}% | {own.layers[0].format} | {figures} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--zeros", type=int, nargs="*", default=[70, 80, 90, 97], help="percentages")
    parser.add_argument("--block", type=int, default=128, help="inputs that share a scale")
    parser.add_argument("--level", type=int, default=4, help="MatMulNBits' accuracy_level")
    parser.add_argument("--threads", type=int, nargs="*", default=[1, 2])
    parser.add_argument("--tokens", type=int, nargs="*", default=[1, 32])
    parser.add_argument("--seconds", type=float, default=3.0)
    parser.add_argument("--modules", type=Path, help="a folder to keep the compiled modules in")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        report(arguments.modules or Path(folder), arguments)


if __name__ == "__main__":
    main()
