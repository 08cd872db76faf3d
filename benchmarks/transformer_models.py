"""Whole transformers, and stacks of linear layers, beside onnxruntime: `python benchmarks/transformer_models.py`.

Models that the folder lacks are first made by models/make.py, which needs `pip install ".[models]"`.
"""

from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
from harness import Table, compare, int8_file, model_arguments, model_file
from onnx import helper, numpy_helper

import sparsec
from sparsec.frontend.onnx.read import read_model


@dataclass(frozen=True)
class Case:
    model: str
    zeros: int
    target: float | None
    shape: tuple[int, int] = (1, 128)
    threads: int = 1
    dynamic: bool = False
    past: int = 0  # tokens in a decoder's cache

    def __str__(self) -> str:
        shape = "1 image" if self.model.startswith("vit") else "×".join(map(str, self.shape))
        notes = [f"after {self.past}"] * bool(self.past) + ["dynamic"] * self.dynamic
        notes += [f"{self.threads} threads"] * (self.threads > 1)
        return ", ".join([self.model, f"{self.zeros}%" if self.zeros else "dense", shape, *notes])


CASES = [
    *(Case("bert-base", zeros, target) for zeros, target in ((0, 1.0), (70, 1.75), (95, 6.3), (90, 6.0))),
    Case("bert-base", 90, 3.8, threads=2),
    *(Case("bert-base", 90, 2.5, shape, dynamic=True) for shape in ((1, 16), (1, 77), (8, 40))),
    Case("bert-base", 90, 4.8, (1, 384), dynamic=True),
    Case("vit-base", 90, 4.7),
    *(Case(name, 90, 2.8) for name in ("distilbert", "roberta", "minilm")),
    Case("gpt2", 90, 1.8),
    *(
        Case(name, 90, None, shape, dynamic=True, past=past)
        for name in ("gpt2-cache", "smollm2-cache")
        for shape, past in (((1, 128), 0), ((1, 1), 128))
    ),
]
STACKS = {"stack, 90%, 128 rows": (1, 3.5), "stack, 90% in 4×4 blocks, 128 rows": (4, 5.0)}


def stack(block: int, sizes: tuple[int, ...] = (768, 3072) * 4 + (768,)) -> onnx.ModelProto:
    """Linear + ReLU + LayerNorm, with a tenth of the blocks kept."""
    rng, nodes, arrays = np.random.default_rng(0), [], {}
    for n, (inputs, outputs) in enumerate(pairwise(sizes)):
        kept = np.kron(rng.random((inputs // block, outputs // block)) < 0.1, np.ones((block, block)))
        arrays[f"weight{n}"] = rng.standard_normal(kept.shape) * kept / np.sqrt(inputs / 10)
        arrays |= {f"{name}{n}": rng.normal(name == "gain", 0.1, outputs) for name in ("bias", "gain", "shift")}
        nodes += [
            helper.make_node("Gemm", [f"x{n}", f"weight{n}", f"bias{n}"], [f"sum{n}"]),
            helper.make_node("Relu", [f"sum{n}"], [f"active{n}"]),
            helper.make_node("LayerNormalization", [f"active{n}", f"gain{n}", f"shift{n}"], [f"x{n + 1}"]),
        ]
    first, last = (helper.make_tensor_value_info(f"x{n}", 1, [128, sizes[n]]) for n in (0, len(sizes) - 1))
    weights = [numpy_helper.from_array(array.astype(np.float32), name) for name, array in arrays.items()]
    graph = helper.make_graph(nodes, "stack", [first], [last], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)


def inputs_of(case: Case, path: Path) -> dict[str, np.ndarray]:
    """No token is padding, so that skipping masked keys flatters nothing."""
    rng, (batch, length) = np.random.default_rng(0), case.shape
    known = {
        "input_ids": rng.integers(1000, 20000, case.shape),
        "attention_mask": np.ones((batch, case.past + length), np.int64),
        "token_type_ids": np.zeros(case.shape, np.int64),
        "position_ids": np.tile(case.past + np.arange(length), (batch, 1)),
    }

    def random(shape: tuple) -> np.ndarray:
        sizes = [batch, *(size if isinstance(size, int) else case.past for size in shape[1:])]
        return rng.standard_normal(sizes, np.float32)

    return {
        port.name: known[port.name] if port.name in known else random(port.shape) for port in read_model(path).inputs
    }


@lru_cache(maxsize=1)
def compiled(path: Path, shapes: tuple, threads: int, arch: str | None) -> sparsec.Module:
    return sparsec.compile(path, arch=arch, input_shapes=dict(shapes), threads=threads, verify=False)


def main() -> None:
    arguments = model_arguments(__doc__)
    table = Table()
    for name, (block, target) in STACKS.items():
        if arguments.only in name:
            model, feed = stack(block), {"x0": np.random.default_rng(0).standard_normal((128, 768), np.float32)}
            module = sparsec.compile(model, arch=arguments.arch, threads=1)
            table.add(name, compare(model, module, feed, seconds=arguments.seconds), target)
    for case in CASES:
        if arguments.only in str(case):
            path = model_file(case.model, case.zeros, arguments.folder)
            feed = inputs_of(case, path)
            shapes = () if case.dynamic else tuple((name, array.shape) for name, array in feed.items())
            module = compiled(path, shapes, case.threads, arguments.arch)
            int8 = int8_file(case.model, arguments.folder)
            table.add(str(case), compare(path, module, feed, case.threads, arguments.seconds, int8), case.target)


if __name__ == "__main__":
    main()
