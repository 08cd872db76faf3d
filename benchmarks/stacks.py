"""Stacks of linear layers with made-up patterns, beside onnxruntime: `python benchmarks/stacks.py [WORD...]`.

Only the cases whose names contain one of the words are run.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import onnx
import scipy.sparse
from harness import Table, compare
from onnx import helper, numpy_helper

import sparsec
from sparsec.tools.timing import onnxruntime_session, time_interleaved

RNG = np.random.default_rng(0)
SECONDS = 2.0
FEED_FORWARD = ((3072, 768), (768, 3072)) * 2
SQUARE = ((4096, 4096),) * 3

Mask = Callable[[tuple[int, int]], np.ndarray]


def stack(
    weights: Sequence[np.ndarray], tokens: int | str, epilogue: bool = True, activation: str = "Relu"
) -> onnx.ModelProto:
    """Of [outputs, inputs] weights, each followed by a bias and the activation."""
    nodes, constants, value = [], [], "x"
    for number, weight in enumerate(weights):
        constants.append(numpy_helper.from_array(np.ascontiguousarray(weight.T, np.float32), f"w{number}"))
        steps = [("MatMul", f"w{number}")]
        if epilogue:
            constants.append(numpy_helper.from_array(RNG.normal(0, 0.1, len(weight)).astype(np.float32), f"b{number}"))
            steps += [("Add", f"b{number}"), (activation,)]
        for kind, *operands in steps:
            nodes.append(helper.make_node(kind, [value, *operands], [value := f"{kind}{number}"]))
    x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [tokens, weights[0].shape[1]])
    y = helper.make_tensor_value_info(value, onnx.TensorProto.FLOAT, None)
    graph = helper.make_graph(nodes, "stack", [x], [y], constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)


def masked(shape: tuple[int, int], mask: Mask) -> np.ndarray:
    kept = np.broadcast_to(mask(shape), shape)
    return RNG.standard_normal(shape, np.float32) * kept * np.float32(np.sqrt(shape[0] / kept.sum()))


def scattered(zeros: float, shape: tuple[int, int]) -> np.ndarray:
    return RNG.random(shape, np.float32) >= zeros


def two_of_four(shape: tuple[int, int]) -> np.ndarray:
    return (RNG.random((shape[0], shape[1] // 4, 4), np.float32).argsort() < 2).reshape(shape)


def half_dead(shape: tuple[int, int]) -> np.ndarray:
    return RNG.permutation(shape[0])[:, None] % 2 == 0


def skewed(shape: tuple[int, int]) -> np.ndarray:
    """90% zeros, and 90% of the rest in the first tenth of the rows."""
    return RNG.random(shape, np.float32) < np.where(np.arange(shape[0]) < shape[0] // 10, 0.9, 0.1 / 9)[:, None]


def cases() -> Iterator[tuple[str, Sequence[tuple[int, int]], Mask, int, str, float | None]]:
    """Name, shapes, pattern, tokens, activation and target. Tanh leaves no zeros among the activations to skip."""
    for zeros in (0, 0.3, 0.5):
        for tokens, note in ((128, ""), (128, ", dynamic"), (1, "")):
            name = f"768↔3072, {zeros:.0%} zeros, batch {tokens}{note}"
            yield name, FEED_FORWARD, partial(scattered, zeros), tokens, "Tanh" if tokens == 1 else "Relu", 0.95
    yield "768↔3072, 2:4, batch 128", FEED_FORWARD, two_of_four, 128, "Relu", 1.2
    yield "768↔3072, half the neurons dead, batch 128", FEED_FORWARD, half_dead, 128, "Relu", 1.8
    for zeros, target in ((0.5, 1.3), (0.9, 4)):
        for activation, note in (("Tanh", ""), ("Relu", ""), ("Tanh", ", dynamic")):
            name = f"4096×4096, {zeros:.0%} zeros, {activation}, batch 1{note}"
            yield name, SQUARE, partial(scattered, zeros), 1, activation, None if note else target


def blocks(zeros: float, size: tuple[int, int], shape: tuple[int, int]) -> np.ndarray:
    return np.kron(scattered(zeros, (shape[0] // size[0], shape[1] // size[1])), np.ones(size, bool))


def by_format() -> None:
    """Whole calls of one stack in every format. A format that cannot hold the pattern has no figure."""
    unstructured = {f"{zeros:.0%}": partial(scattered, zeros) for zeros in (0.5, 0.7, 0.9, 0.99)}
    many = unstructured | {"2:4": two_of_four, "90% in 4×4": partial(blocks, 0.9, (4, 4))}
    few = unstructured | {"90% in 16×1": partial(blocks, 0.9, (16, 1))}
    for tokens, shapes, masks, formats in (
        (128, FEED_FORWARD[:2], many, ("dense", "csr", "sell", "ell", "hyb", "tiles", "nm", "bsr", "bell")),
        (1, SQUARE[:2], few, ("dense", "bitmask", "sell", "csc")),
    ):
        print(f"\n| zeros, batch {tokens} | {' | '.join(formats)} | auto |\n| --- |{' ---: |' * (1 + len(formats))}")
        for name, mask in masks.items():
            model = stack([masked(shape, mask) for shape in shapes], tokens, activation="Tanh")
            modules = {f: sparsec.compile(model, format=f, threads=1, verify=False) for f in (*formats, "auto")}
            engines = {f: m for f, m in modules.items() if f == "auto" or m.layers[0].format.startswith(f)}
            ratios = speed_ups(model, engines, RNG.standard_normal((tokens, shapes[0][1]), np.float32))
            cells = (f"{ratios[f]:.2f}" if f in ratios else "" for f in modules)
            print(f"| {name} | {' | '.join(cells)} {modules['auto'].layers[0].format} |", flush=True)


def speed_ups(model: onnx.ModelProto, modules: dict[str, sparsec.Module], x: np.ndarray) -> dict[str, float]:
    engines = modules | {"onnxruntime": onnxruntime_session(model, 1)}
    times = time_interleaved({name: partial(engine.run, None, {"x": x}) for name, engine in engines.items()}, SECONDS)
    return {name: times["onnxruntime"].median / times[name].median for name in modules}


def activation_sparsity() -> None:
    """A layer after a ReLU, on inputs of which more or fewer are positive."""
    for zeros, formats in ((0, ("dense",)), (0.9, ("sell", "auto"))):
        model = stack([masked(SQUARE[0], partial(scattered, zeros))], 1, epilogue=False)
        model.graph.node[0].input[0] = "positive"
        model.graph.node.insert(0, helper.make_node("Relu", ["x"], ["positive"]))
        modules = [sparsec.compile(model, format=format, threads=1, verify=False) for format in formats]
        for density in (1, 0.5, 0.1, 0.02):
            x = np.where(RNG.random((1, SQUARE[0][1])) < density, 1, -1).astype(np.float32)
            ratios = speed_ups(model, {module.layers[0].format: module for module in modules}, x)
            figures = ", ".join(f"{name} {ratio:.1f}" for name, ratio in ratios.items())
            print(f"activations: {zeros:.0%} zeros in the weight, {density:.0%} of the inputs positive: {figures}")


def load_balance() -> None:
    for tokens in (1, 64, 128):
        module = sparsec.compile(stack([masked((4096, 4096), skewed)], tokens), threads=2, verify=False)
        feed = {"x": RNG.standard_normal((tokens, 4096), np.float32)}
        calls = {threads: partial(module.with_threads(threads).run, None, feed) for threads in (1, 2)}
        one, two = (timing.median for timing in time_interleaved(calls, SECONDS).values())
        print(f"balance: a skewed 4096×4096 layer at batch {tokens} is {one / two:.2f} times as fast on two threads")


def sparse_input() -> None:
    weight = RNG.standard_normal((256, 100_000), np.float32)
    model, table = stack([weight], 64, epilogue=False), np.ascontiguousarray(weight.T)
    x = scipy.sparse.random_array((64, 100_000), density=1e-3, dtype=np.float32, format="csr", rng=RNG)
    module = sparsec.compile(model, sparse_inputs=["x"], threads=1, verify=False)
    calls = {
        "sparsec": partial(module.run, None, {"x": x}),
        "onnxruntime": partial(onnxruntime_session(model, 1).run, None, {"x": x.toarray()}),
        "scipy": lambda: [x @ table],
    }
    np.testing.assert_allclose(calls["sparsec"]()[0], calls["onnxruntime"]()[0], atol=1e-3)
    ours, dense, peer = (timing.median for timing in time_interleaved(calls, SECONDS).values())
    print(f"sparse input: {1e3 * ours:.2f} ms, {dense / ours:.0f} times onnxruntime and {peer / ours:.1f} times scipy")


def main(words: Sequence[str]) -> None:
    def wanted(name: str) -> bool:
        return not words or any(word in name for word in words)

    table = Table()
    for name, shapes, mask, tokens, activation, target in cases():
        if wanted(name):
            weights = [masked(shape, mask) for shape in shapes]
            model = stack(weights, "batch" if "dynamic" in name else tokens, activation=activation)
            module = sparsec.compile(model, threads=1, verify=False)
            feed = {"x": RNG.standard_normal((tokens, shapes[0][1]), np.float32)}
            formats = ", ".join(dict.fromkeys(layer.format for layer in module.layers))
            table.add(f"{name} ({formats})", compare(model, module, feed, seconds=SECONDS), target)
    print()
    others = {"balance": load_balance, "sparse input": sparse_input, "activations": activation_sparsity}
    for name, run in (others | {"by format": by_format}).items():
        if wanted(name):
            run()


if __name__ == "__main__":
    main(sys.argv[1:])
