"""Record what the compiler makes of small models on every architecture, so that a refactor can show it changed nothing.

    python benchmarks/snapshot.py record before.json [--models GLOB,...] [--archs NAME,...] [--assembly]
    python benchmarks/snapshot.py compare before.json after.json

It records the sparsec that Python imports, so PYTHONPATH chooses the checkout. Nothing is linked or run.
"""

import argparse
import hashlib
import json
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import onnx

from sparsec import compiler, hardware
from sparsec.backend import llvm
from sparsec.backend.cuda.nvcc import Binary
from sparsec.ops import Layer
from sparsec.options import Options
from sparsec.schedules.tir import fingerprint, symbol_of
from tests.images import batch_norm, conv, filters
from tests.networks import encoder, specs
from tests.quantised_graphs import MICROSOFT, QuantisedGraph

GPUS = ("sm_80", "sm_90a")
SYMBOL = re.compile(r"\w+_[0-9a-f]{10}(?![0-9a-f])")
Case = tuple[Callable[[], onnx.ModelProto], dict[str, Any]]


def stack(tokens: int | str, sparsity: float = 0.9, block: tuple[int, int] = (1, 1)) -> onnx.ModelProto:
    g = QuantisedGraph()
    x = g.input("x", [tokens, 192])
    hidden = g.op("Relu", g.linear(x, 192, 320, sparsity, block))
    return g.model(g.layer_norm(g.op("Add", g.linear(hidden, 320, 192, sparsity, block), x), 192))


def single(tokens: int | str, sparsity: float = 0.8) -> onnx.ModelProto:
    g = QuantisedGraph()
    return g.model(g.linear(g.input("x", [tokens, 200]), 200, 72, sparsity))


def two_of_four() -> onnx.ModelProto:
    g = QuantisedGraph()
    kept = (g.rng.random((64, 32, 4)).argsort(axis=2) < 2).reshape(64, 128)
    return g.model(g.op("MatMul", g.input("x", [64, 128]), (g.random(64, 128) * kept).T))


def gated(tokens: int | str, caches: int = 0) -> onnx.ModelProto:
    g = QuantisedGraph()
    x = g.input("x", [tokens, 512])
    past = [g.op("Identity", g.input(f"past{n}", [1, 2, "past", 8])) for n in range(caches)]
    gate = g.linear(x, 512, 1024, 0.8, bias=False)
    return g.model(g.op("Mul", g.op("Mul", gate, g.op("Sigmoid", gate)), g.linear(x, 512, 1024, 0.8)), *past)


def experts() -> onnx.ModelProto:
    g = QuantisedGraph()
    total = x = g.input("x", [1, 40])
    gates = g.op("Relu", g.linear(x, 40, 2, 0))
    for number in range(2):
        total = g.op("Add", total, g.op("Mul", g.linear(x, 40, 40, 0.7), g.op("Gather", gates, [number], axis=-1)))
    return g.model(total)


def quantised(tokens: int | str, dynamic: bool = False, **pattern: float) -> onnx.ModelProto:
    g = QuantisedGraph()
    x = g.input("x", [tokens, 128])
    if dynamic:
        return g.model(*(g.dynamic_linear(x, 128, 96, **pattern) for _ in range(2)))
    return g.model(g.rounded(g.op("Relu", g.qdq_linear(g.rounded(x, 0.03, 120), 128, 96, **pattern)), 0.02, 0))


def grouped(bits: int, sparsity: float = 0.0) -> onnx.ModelProto:
    g = QuantisedGraph()
    levels = np.where(g.rng.random((96, 128)) < sparsity, 1 << bits - 1, g.rng.integers(0, 1 << bits, (96, 128)))
    packed = (levels[:, ::2] | levels[:, 1::2] << 4 if bits == 4 else levels).astype(np.uint8).reshape(96, 2, -1)
    operands = (g.input("x", [1, 128]), packed, g.scales(192, 9))
    return g.model(g.op("MatMulNBits", *operands, N=96, K=128, bits=bits, block_size=64, domain=MICROSOFT))


def image(shape: list[int | str], outputs: int, *window: int, sparsity: float = 0.9, **how: Any) -> onnx.ModelProto:
    g = QuantisedGraph()
    weight = filters(g, outputs, int(shape[1]) // how.get("group", 1), *window, sparsity=sparsity)
    return g.model(g.op("Relu", g.op("Conv", g.input("x", shape), weight, g.random(outputs), **how)))


def residual_block() -> onnx.ModelProto:
    g = QuantisedGraph()
    x = g.op("MaxPool", g.input("x", [1, 16, 28, 28]), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    y = g.op("Relu", batch_norm(g, conv(g, x, 16, 32), 32))
    return g.model(g.op("AveragePool", g.op("Add", conv(g, y, 32, 16, 3), x), kernel_shape=[2, 2], strides=[2, 2]))


def quantised_images(**pattern: float) -> onnx.ModelProto:
    g = QuantisedGraph()
    x = g.qdq_convolution(g.rounded(g.input("x", [1, 16, 14, 14]), 0.03, 120), 16, 32, (3, 3), pattern, pads=[1] * 4)
    x = g.rounded(g.op("MaxPool", g.rounded(g.op("Relu", x), 0.02, 0), kernel_shape=[2, 2], strides=[2, 2]), 0.02, 0)
    return g.model(g.qdq_convolution(x, 32, 16, (1, 1), pattern))


def cases() -> Iterator[tuple[str, Case]]:
    yield "encoder", (partial(encoder, 1, shape=(1, 64)), {})
    yield "encoder-unfused", (partial(encoder, 1, shape=(1, 64)), {"fuse": False})
    yield "stack", (partial(stack, 64), {})
    yield "stack-dense", (partial(stack, 64, 0), {})
    yield "stack-blocks", (partial(stack, 64, 0.8, (4, 4)), {})
    yield "stack-one-token", (partial(stack, 1), {})
    yield "linear-any-batch", (partial(single, "batch", 0.9), {})
    yield "linear-2:4", (two_of_four, {"format": "2:4"})
    for format in ("csr", "ell", "hyb", "tiles", "bsr"):
        yield f"linear-{format}", (partial(single, 64), {"format": format})
    for format in ("dense", "bitmask", "csc", "sell"):
        yield f"one-token-{format}", (partial(single, 1), {"format": format})
    for weights in ("fp16", "bf16", "int8"):
        yield f"weights-{weights}", (partial(single, 64), {"weights": weights})
    yield "gated", (partial(gated, 64), {})
    yield "gated-generation", (partial(gated, "tokens", 2), {})
    yield "experts", (experts, {})
    yield "sparse-input", (partial(single, "batch"), {"sparse_inputs": ["x"]})
    yield "int8-dense", (partial(quantised, 64, sparsity=0), {})
    yield "int8-blocks", (partial(quantised, 64, sparsity=0.8, block=4), {})
    yield "int8-dynamic", (partial(quantised, 64, True, sparsity=0.95), {})
    yield "int8-one-token", (partial(quantised, 1), {})
    yield "int8-as-csr", (partial(quantised, 64), {"format": "csr"})
    yield "int4", (partial(grouped, 4), {})
    yield "int4-sparse", (partial(grouped, 4, 0.95), {})
    yield "int8-groups", (partial(grouped, 8), {})
    yield "conv-block", (residual_block, {})
    yield "conv-dense", (partial(image, [1, 32, 14, 14], 32, 3, 3, sparsity=0, pads=[1] * 4), {})
    yield "conv-any-size", (partial(image, ["n", 8, "h", "w"], 16, 3, 3, strides=[2, 2]), {})
    yield "conv-groups", (partial(image, [1, 16, 100], 16, 5, group=2), {"format": "csr"})
    yield "conv-depthwise", (partial(image, [1, 16, 14, 14], 16, 3, 3, sparsity=0, group=16), {})
    yield "conv-3d", (partial(image, [1, 4, 6, 6, 6], 8, 3, 3, 3), {})
    yield "conv-int8", (partial(quantised_images, sparsity=0.7, block=4), {})
    yield "conv-int8-as-csf", (quantised_images, {"format": "csf"})


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def snapshot(model: onnx.ModelProto, options: Options, assembly: bool) -> dict[str, Any]:
    """A kernel's symbol comes from its key, which a refactor may change, so code is compared without symbols."""
    kernels: dict[str, str] = {}
    host, cuda = [], []

    def kernel(function: Any, cpu: hardware.Cpu) -> bytes:
        text = llvm.assembly(function, cpu) if assembly else fingerprint(function)
        kernels[symbol_of(function)] = digest(SYMBOL.sub("kernel", text))
        return b""

    stand_ins = {
        "backend.llvm.compile_kernel": kernel,
        "backend.llvm.compile_host": lambda functions, _: host.extend(functions.values()) or b"",
        "backend.cuda.nvcc.compile_source": lambda source, _: cuda.append(source) or Binary(b"", "", ""),
        "backend.assemble.Module": lambda stored, _: stored,
        "runtime.toolchain.compile_c": lambda *_: b"",
        "runtime.toolchain.link": lambda *_: b"",
    }
    plan = compiler.plan(model, options)
    with ExitStack() as patches:
        for name, stand_in in stand_ins.items():
            patches.enter_context(mock.patch(f"sparsec.{name}", stand_in))
        stored: Any = compiler.build(plan)
    offers = [
        sorted(f"{o.format.name} {o.seconds:.6g} {o.other_seconds:.6g} {o.bytes} {o.refusal}" for o in layer.offers)
        for layer in specs(plan, Layer)
    ]
    calls = (SYMBOL.sub(lambda found: kernels.get(found[0], "kernel"), function.script()) for function in host)
    return {
        "plans": [f"{p.format} {p.fused} {p.bytes} {p.imbalance:.4f} {p.reason}" for p in plan.layers],
        "offers": [f"layer {number}: {offer}" for number, own in enumerate(offers) for offer in own],
        "weights": [hashlib.sha256(stored.contents["weights.bin"]).hexdigest()],
        "kernels": sorted(kernels.values()) + [digest(SYMBOL.sub("kernel", source)) for source in cuda],
        "host": [digest(text) for text in calls],
    }


def record(path: Path, globs: list[str], archs: list[str], assembly: bool) -> None:
    results = {}
    for name, (make, options) in cases():
        for arch in archs if any(fnmatchcase(name, glob) for glob in globs) else ():
            target = "cuda" if arch.startswith("sm_") else "cpu"
            try:
                result = snapshot(make(), Options(target=target, arch=arch, threads=2, **options), assembly)
            except Exception as error:  # a refusal is behaviour too
                result = {"error": [f"{type(error).__name__}: {error}"]}
            results[f"{name} on {arch}"] = result
    path.write_text(json.dumps(results, indent=1))
    print(f"{len(results)} cases, of which {sum('error' in result for result in results.values())} are refused")


def compare(before: dict[str, Any], after: dict[str, Any]) -> int:
    """Print how the cases that both hold differ, and return how many do."""
    shared = [case for case in before if case in after]
    changed = [case for case in shared if before[case] != after[case]]
    for case in changed:
        for part in sorted(before[case].keys() | after[case].keys()):
            old, new = (side[case].get(part, []) for side in (before, after))
            if old != new:
                gone, come = ([line for line in one if line not in other] for one, other in ((old, new), (new, old)))
                print(f"{case}: {part}: -{len(gone)} +{len(come)} of {len(old)}: {gone[:1]} -> {come[:1]}")
    print(f"{len(changed)} of {len(shared)} cases differ")
    return len(changed) if shared else 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    recording = commands.add_parser("record")
    recording.add_argument("file", type=Path)
    recording.add_argument("--models", default="*", help="globs, separated by commas")
    recording.add_argument("--archs", default=",".join([*hardware.CPUS, *GPUS]))
    recording.add_argument("--assembly", action="store_true", help="of each kernel, not its TIR; this is slower")
    commands.add_parser("compare").add_argument("files", type=Path, nargs=2)
    given = parser.parse_args()
    if given.command == "record":
        record(given.file, given.models.split(","), given.archs.split(","), given.assembly)
    else:
        sys.exit(bool(compare(*(json.loads(path.read_text()) for path in given.files))))


if __name__ == "__main__":
    main()
