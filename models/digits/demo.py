"""Train a small dense model, compress it with no labels, and show its accuracy, time and size beside onnxruntime's."""

import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnx
from data import digits
from onnx import helper, numpy_helper
from sklearn.neural_network import MLPClassifier

import sparsec
from sparsec.cli.terminal import showing_progress
from sparsec.tools.timing import onnxruntime_session, time_interleaved

WIDTHS, EPOCHS = (512, 512, 256), 20
KEEP, MINUTES = 0.98, 0.75


def train_dense(path: Path) -> None:
    with warnings.catch_warnings(action="ignore"):  # that it could train for longer
        network = MLPClassifier(WIDTHS, max_iter=EPOCHS, random_state=0).fit(*digits(held_out=False))
    nodes, constants, x = [], [], "pixels"
    for number, (weight, bias) in enumerate(zip(network.coefs_, network.intercepts_, strict=True)):
        name, is_last = f"layer{number}", number == len(WIDTHS)
        constants += [numpy_helper.from_array(weight, f"{name}.weight"), numpy_helper.from_array(bias, f"{name}.bias")]
        nodes.append(
            helper.make_node("Gemm", [x, f"{name}.weight", f"{name}.bias"], ["logits" if is_last else name], name)
        )
        nodes += [] if is_last else [helper.make_node("Relu", [name], [x := f"{name}.relu"])]
    pixels, logits = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", size])
        for name, size in (("pixels", 64), ("logits", 10))
    )
    graph = helper.make_graph(nodes, "digits", [pixels], [logits], constants)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10), path)


def main(folder: Path) -> None:
    dense, small = folder / "dense.onnx", folder / "small.onnx"
    print("Training a dense model of handwritten digits, and compressing it with unlabelled ones.")
    train_dense(dense)
    unlabelled = [{"pixels": batch} for batch in np.array_split(digits(held_out=False)[0], 4)]
    with showing_progress():
        result = sparsec.compress(dense, small, unlabelled, keep=KEEP, minutes=MINUTES, distil=False)
    for layer in result.layers:
        print(f"{layer.name}  {layer.sparsity:4.0%} zeros  {layer.pattern:12} {layer.number_type:8} {layer.reason}")

    pixels, labels = digits(held_out=True)
    module, session = sparsec.compile(small, threads=1), onnxruntime_session(dense, threads=1)
    calls = {"onnxruntime, dense": session, "sparsec, compressed": module}
    calls = {name: lambda model=model: model.run(None, {"pixels": pixels}) for name, model in calls.items()}
    timings, sizes = time_interleaved(calls, seconds=2), (dense.stat().st_size, module.nbytes)
    print(f"\n{len(labels)} digits that neither step saw, in one batch, on one thread")
    print(f"{'':20} {'accuracy':>8} {'time':>11} {'size':>10}")
    for (name, call), size in zip(calls.items(), sizes, strict=True):
        accuracy = (call()[0].argmax(axis=1) == labels).mean()
        print(f"{name:20} {accuracy:8.1%} {timings[name].median * 1e3:8.2f} ms {size / 1e3:7,.0f} kB")
    theirs, ours = (timing.median for timing in timings.values())
    print(f"\nsparsec is {theirs / ours:.1f} times as fast, in {sizes[1] / sizes[0]:.0%} of the bytes.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
