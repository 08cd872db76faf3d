"""How compile time and memory grow with a model's bytes and with its layers: `python benchmarks/compile_scaling.py`.

Each model is written to a temporary folder, and compiled and verified in a new process with no kernel cache.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import onnx
from harness import compile_afresh, machine
from onnx import TensorProto, helper, numpy_helper

CASES = {"small": (1, 128), "100-layers": (100, 128), "1000-layers": (1000, 128), "100MB": (6, 2048), "1GB": (60, 2048)}


def write_model(path: Path, layers: int, width: int) -> None:
    """Blocks of a 90% sparse MatMul, a bias, ReLU, a residual and LayerNorm, with the weights in external data."""
    rng = np.random.default_rng(0)
    nodes, tensors, x = [], [], "x"
    with path.with_suffix(".data").open("wb") as data:
        for number in range(layers):
            weight = rng.standard_normal((width, width), np.float32) * np.float32((0.1 * width) ** -0.5)
            weight[rng.random((width, width), np.float32) < 0.9] = 0
            stored = TensorProto(name=f"w{number}", dims=weight.shape, data_type=TensorProto.FLOAT)
            stored.data_location = TensorProto.EXTERNAL
            for key, value in (("location", path.stem + ".data"), ("offset", data.tell()), ("length", weight.nbytes)):
                stored.external_data.add(key=key, value=str(value))
            data.write(weight.data)
            vector = numpy_helper.from_array(rng.uniform(0.5, 1, width).astype(np.float32), f"v{number}")
            tensors += [stored, vector]
            steps = (
                ("MatMul", stored.name),
                ("Add", vector.name),
                ("Relu",),
                ("Add", x),
                ("LayerNormalization", vector.name),
            )
            for kind, *others in steps:
                nodes.append(helper.make_node(kind, [x, *others], [f"t{len(nodes)}"]))
                x = nodes[-1].output[0]
    ports = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, ["tokens", width])] for name in ("x", x)]
    graph = helper.make_graph(nodes, "stack", *ports, tensors)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10), path)


def measure(path: Path, verify: bool) -> tuple[float, float, float]:
    """Seconds on the clock, seconds of processor time, and the peak of resident megabytes."""
    script = f"import sparsec, sys; sparsec.compile(sys.argv[1], verify={verify})"
    seconds, usage = compile_afresh(path, "-c", script, path)
    return seconds, usage.ru_utime + usage.ru_stime, 1024 * usage.ru_maxrss / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--no-verify", action="store_true")
    arguments = parser.parse_args()
    print(machine(), end="\n\n")
    print("| layers | file, MB | clock, s | processor, s | peak memory, MB |\n| ---: | ---: | ---: | ---: | ---: |")
    for layers, width in map(CASES.get, arguments.cases):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.onnx")
            write_model(path, layers, width)
            size = sum(file.stat().st_size for file in path.parent.iterdir()) / 1e6
            clock, processor, memory = measure(path, not arguments.no_verify)
        print(f"| {layers:,} | {size:,.0f} | {clock:.1f} | {processor:.1f} | {memory:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
