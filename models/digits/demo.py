"""Compile the demo model, and show its accuracy, time and size beside onnxruntime's."""

from pathlib import Path

from data import digits

import sparsec
from sparsec.tools.timing import onnxruntime_session, time_interleaved

MODEL = Path(__file__).with_name("digits.onnx")


def main() -> None:
    pixels, labels = digits(held_out=True)
    feeds = {"pixels": pixels}
    module = sparsec.compile(MODEL, threads=1)
    for layer in module.layers:
        print(f"{layer.name:10} {layer.sparsity:4.0%} zeros  {layer.format:8} {' + '.join(layer.fused)}")

    session = onnxruntime_session(MODEL, threads=1)
    calls = {"onnxruntime": lambda: session.run(None, feeds), "sparsec": lambda: module.run(None, feeds)}
    sizes = {"onnxruntime": MODEL.stat().st_size, "sparsec": module.nbytes}
    timings = time_interleaved(calls, seconds=2)
    print(f"\n{len(labels)} held-out handwritten digits in one batch, one thread")
    print(f"{'':12} {'accuracy':>8} {'time':>11} {'size':>10}")
    for name, call in calls.items():
        accuracy = (call()[0].argmax(axis=1) == labels).mean()
        print(f"{name:12} {accuracy:8.1%} {timings[name].median * 1e3:8.2f} ms {sizes[name] / 1e3:7,.0f} kB")
    speedup = timings["onnxruntime"].median / timings["sparsec"].median
    print(f"\nsparsec is {speedup:.1f} times as fast, in {module.nbytes / sizes['onnxruntime']:.0%} of the bytes.")


if __name__ == "__main__":
    main()
