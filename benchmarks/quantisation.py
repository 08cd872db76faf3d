"""Time quantised models beside onnxruntime, and narrowed weights beside fp32 ones: `python benchmarks/quantisation.py`.

The folder holds what `models/quantise.py` and `models/make.py` write. A case whose file is missing is left out.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from harness import machine

import sparsec
from sparsec.frontend.onnx.read import read_model
from sparsec.tools.timing import onnxruntime_session, time_interleaved
from sparsec.verify import verify

# The file, the file that onnxruntime runs, and the speed-up to reach on a processor with VNNI.
CASES = (
    ("bert-base-90-1x4-int8", "bert-base-90-1x4-int8", 2.3),
    ("bert-base-90-1x4-int8", "bert-base-90-1x4", 7),
    ("bert-base-90-int8", "bert-base-90-int8", 1.5),
    ("resnet50-90-1x4-int8", "resnet50-90-1x4-int8", 1.3),
    ("resnet50-0-1x4-int8", "resnet50-0-1x4-int8", 1.3),
    ("resnet50-70-1x4-int8", "resnet50-0-1x4-int8", 2),
    ("minilm-xenova-quantized", "minilm-xenova-quantized", 0.85),
)
TOKENS, WIDTH = 128, 4096


def feed_for(path: Path) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    examples = {
        "input_ids": rng.integers(1000, 20000, (1, TOKENS)),
        "attention_mask": np.ones((1, TOKENS), np.int64),
        "token_type_ids": np.zeros((1, TOKENS), np.int64),
        "pixel_values": rng.standard_normal((1, 3, 224, 224), np.float32),
    }
    return {port.name: examples[port.name] for port in read_model(path).inputs}


def stack(layers: int) -> onnx.ModelProto:
    """Square layers with 90% zeros, for one token. tanh leaves no zeros in the activations to skip."""
    rng, nodes, weights = np.random.default_rng(0), [], []
    for number in range(layers):
        values = rng.standard_normal((WIDTH, WIDTH), np.float32) * (rng.random((WIDTH, WIDTH), np.float32) < 0.1)
        weights.append(onnx.numpy_helper.from_array(values / np.float32(0.1 * WIDTH) ** 0.5, f"w{number}"))
        nodes.append(onnx.helper.make_node("MatMul", [f"x{number}", f"w{number}"], [f"y{number}"]))
        nodes.append(onnx.helper.make_node("Tanh", [f"y{number}"], [f"x{number + 1}"]))
    first, last = (onnx.helper.make_tensor_value_info(f"x{n}", onnx.TensorProto.FLOAT, (1, WIDTH)) for n in (0, layers))
    graph = onnx.helper.make_graph(nodes, "stack", [first], [last], weights)
    return onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 20)], ir_version=10)


def report(case: str, peer: str, seconds: tuple[float, float], target: float | None, error: float) -> None:
    times = (f"{1e3 * value:.3g}" for value in seconds)
    cells = (case, peer, *times, f"{seconds[0] / seconds[1]:.2f}", f"{target or ''}", f"{error:.2g}")
    print(f"| {' | '.join(cells)} |", flush=True)


def time_file(path: Path, peer: Path, target: float, seconds: float) -> None:
    feed = feed_for(path)
    shapes = {name: array.shape for name, array in feed.items()}
    module = sparsec.compile(path, input_shapes=shapes, threads=1, verify=False)
    error = verify(read_model(path), module, feed).outputs[0].relative_rms
    engines = {"peer": onnxruntime_session(peer, 1), "ours": module}
    timings = time_interleaved({name: partial(engine.run, None, feed) for name, engine in engines.items()}, seconds)
    report(path.stem, f"onnxruntime, {peer.stem}", (timings["peer"].median, timings["ours"].median), target, error)


def time_narrowing(layers: int, seconds: float) -> None:
    model, feed = stack(layers), {"x0": np.random.default_rng(1).standard_normal((1, WIDTH), np.float32)}
    kinds = {"fp32": None, "fp16": "fp16", "bf16": "bf16", "int8": "int8"}
    modules = {name: sparsec.compile(model, weights=kind, threads=1, verify=False) for name, kind in kinds.items()}
    timings = time_interleaved({name: partial(module.run, None, feed) for name, module in modules.items()}, seconds)
    (right,) = modules.pop("fp32").run(None, feed)
    for name, module in modules.items():
        error = float(np.linalg.norm(module.run(None, feed)[0] - right) / np.linalg.norm(right))
        times, target = (timings["fp32"].median, timings[name].median), 1.25 if name == "fp16" else None
        report(f"{layers} layers of {WIDTH}x{WIDTH}, weights={name}", "sparsec, fp32", times, target, error)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path(__file__).parent.parent / "models/downloads")
    parser.add_argument("--layers", type=int, default=8, help="of the stack; 0 leaves it out")
    parser.add_argument("--seconds", type=float, default=6.0, help="for each case")
    arguments = parser.parse_args()
    print(machine(), end="\n\n")
    print("| case | against | its ms | sparsec, ms | speed-up | target | relative RMS error |")
    print("| --- | --- | ---: | ---: | ---: | ---: | ---: |")
    for *names, target in CASES:
        path, peer = (arguments.folder / f"{name}.onnx" for name in names)
        if path.exists() and peer.exists():
            time_file(path, peer, target, arguments.seconds)
    if arguments.layers:
        time_narrowing(arguments.layers, arguments.seconds)


if __name__ == "__main__":
    main()
