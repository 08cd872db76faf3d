"""Each number type in each format that can hold it, against numpy, with the vectors of every processor."""

import re
from dataclasses import replace

import numpy as np
import pytest

import sparsec
from sparsec.epilogues import Bias
from sparsec.hardware import CPUS, host_cpu
from sparsec.methods.cpu.encoded import methods_in
from sparsec.offers import Offer
from sparsec.ops import Linear
from sparsec.options import Options
from sparsec.plan import Origin
from sparsec.schedules.cpu.encodings import encodings_of
from sparsec.schedules.cpu.encodings.bfloat16 import Bfloat16
from sparsec.sparsity.matrix import Matrix
from sparsec.sparsity.pattern import find_pattern
from sparsec.targets import target_for
from sparsec.targets.cpu import panel_methods
from sparsec.tuner.trial import Task, build_trial
from tests.graphs import Graph
from tests.modules import run_emulated

HOST = host_cpu()
# AVX-512's vectors and tiles, with each instruction spelt out in plain arithmetic.
WIDE = replace(
    HOST, lanes=16, registers=32, features=tuple(f for f in HOST.features if not re.match("avx[_5]|asimd", f))
)
TILE = 48
LIMITS = {"q15": 2e-3, "bf16": 6e-3, "q7": 4e-2}  # of the relative error of any token


def offers_for(cpu, weight, families=None):
    """One of each name, with a tile so short that a small weight has several."""
    pattern, found = find_pattern(Matrix(weight)), {}
    for encoding in (*encodings_of(cpu), *[Bfloat16()] * (cpu is WIDE)):
        for method in methods_in(encoding, panel_methods(cpu)) * (not encoding.exact):
            for format in method.formats_for(pattern):
                if not format.refusal(pattern) and (not families or format.family in families):
                    found.setdefault(
                        format.name, Offer(method, replace(format, format=replace(format.format, tile=TILE)))
                    )
    return list(found.values())


def module_of(offer, cpu, weight, tokens):
    layer = Linear(
        origin=Origin("layer", "MatMul", weight.shape, 0, 0),
        weight=Matrix(weight),
        epilogue=(Bias(np.zeros(len(weight), np.float32)),),
    )
    options = Options(threads=2)
    task = Task(layer, [(tokens, weight.shape[1])], (tokens, len(weight)))
    return build_trial(task, offer, options, target_for(options, cpu))


def errors(got, x, weight):
    right = x.astype(float) @ weight.T.astype(float)
    return np.linalg.norm(got - right, axis=1) / np.linalg.norm(right, axis=1)


def ragged_weight():
    """Two of four are kept. Its rows differ in size by far, one is empty, and no side is a whole block or word."""
    rng = np.random.default_rng(0)
    kept = (rng.random((39, 27, 4)).argsort() < 2).reshape(39, -1)[:, :105] & (rng.random((39, 105)) < 0.7)
    weight = rng.standard_normal(kept.shape) * kept * rng.uniform(0.5, 2, (39, 1))
    weight[5], weight[7, :TILE] = 0, 0
    return weight.astype(np.float32)


WEIGHT = ragged_weight()
USUAL = ("dense", "sell")


def cases(*processors):
    return [
        pytest.param(cpu, offer, id=f"{label}-{offer.format.name}")
        for label, cpu, families in processors
        for offer in offers_for(cpu, WEIGHT, families)
        if offer.format.name not in ("nm4:8-q15", "nm8:16-q15")
    ]


@pytest.mark.parametrize("offer", offers_for(HOST, WEIGHT) + offers_for(WIDE, WEIGHT), ids=lambda o: o.format.name)
def test_unpacking_gives_the_weight_within_its_rounding(offer):
    loud = replace(offer.format, loudness=np.linspace(1, 2, WEIGHT.shape[1], dtype=np.float32))
    for format in (offer.format, loud):
        arrays = format.pack(Matrix(WEIGHT))
        error = np.linalg.norm(format.unpack(arrays, WEIGHT.shape) - WEIGHT) / np.linalg.norm(WEIGHT)
        assert 0 < error < LIMITS[format.encoding.name] / 2


@pytest.mark.parametrize(("cpu", "offer"), cases(("host", HOST, None), ("wide", WIDE, (*USUAL, "bsr"))))
def test_products_at_the_edges_of_tiles(cpu, offer):
    x = np.random.default_rng(1).standard_normal((64 + 19, WEIGHT.shape[1]), np.float32)
    (got,) = module_of(offer, cpu, WEIGHT, len(x)).run(None, {"input0": x})
    assert errors(got, x, WEIGHT).max() < LIMITS[offer.format.encoding.name]
    assert not got[:, 5].any()


@pytest.mark.parametrize(("cpu", "offer"), cases(("host", HOST, USUAL), ("wide", WIDE, ("dense",))))
def test_odd_tokens_give_sane_results_and_spoil_no_other(cpu, offer):
    plain = np.random.default_rng(2).standard_normal((64 + 19, WEIGHT.shape[1]), np.float32)
    x, column = plain.copy(), np.flatnonzero(WEIGHT[0])[0]
    x[0], x[1, column], x[2, column], x[3, column] = 0, np.nan, np.inf, -np.inf
    scaled = {4: 1e36, 5: 1e20, 6: 1e-20, 7: 1e-30, 70: 1e30}
    for token, size in scaled.items():
        x[token] *= np.float32(size)
    x[8], x[9, column] = 1e-42, 1e30
    module = module_of(offer, cpu, WEIGHT, len(x))
    (got,), (usual,) = (module.run(None, {"input0": each}) for each in (x, plain))
    untouched = [token for token in range(10, len(x)) if token not in scaled]
    np.testing.assert_array_equal(got[untouched], usual[untouched])
    assert not got[0].any()
    assert not np.isfinite(got[1:4, WEIGHT[:, column] != 0]).any()
    assert np.abs(got[8]).max() < 1e-36
    assert errors(got[[*scaled, 9]], x[[*scaled, 9]], WEIGHT).max() < LIMITS[offer.format.encoding.name]


@pytest.mark.parametrize("offer", offers_for(HOST, WEIGHT, USUAL), ids=lambda offer: offer.format.name)
def test_no_sum_overflows_when_a_token_lies_along_a_row(offer):
    """That is where the Cauchy-Schwarz inequality is an equation. Equal values round all the same way."""
    rng = np.random.default_rng(3)
    counts = np.arange(1, 3 * 42, 3)[:, None]
    weight = np.concatenate([np.arange(128) < counts, rng.standard_normal((41, 128))]).astype(np.float32)
    x = np.concatenate([weight, -weight])[::2]
    offer = replace(offer, format=replace(offer.format, format=replace(offer.format.format, tile=128)))
    (got,) = module_of(offer, HOST, weight, len(x)).run(None, {"input0": x})
    bound = np.linalg.norm(x, axis=1)[:, None] * np.linalg.norm(weight, axis=1)
    assert (np.abs(got - x @ weight.T) / bound).max() < 0.08


def model_in(formats):
    g = Graph()
    x = g.input("x", (70, WEIGHT.shape[1]))
    return g.model(*(g.op("MatMul", x, WEIGHT.T * (1 + at), name=name) for at, name in enumerate(formats)))


@pytest.mark.parametrize(
    ("arch", "core", "formats"),
    [
        ("aarch64-dotprod", "max", ("dense-q15", "sell-q15", "dense-q7", "sell-q7", "bsr1x4-q7")),
        ("x86-64-v2", "Nehalem", ("sell-q15", "dense-q7", "sell-q7")),
    ],
)
def test_other_processors_under_qemu(arch, core, formats):
    module = sparsec.compile(
        model_in(formats), arch=arch, precision=8, layer_formats={f: f for f in formats}, verify=False
    )
    assert tuple(layer.format for layer in module.layers) == formats
    x = np.random.default_rng(4).standard_normal((70, WEIGHT.shape[1]), np.float32)
    x[3] *= np.float32(1e30)
    for at, (name, got) in enumerate(zip(formats, run_emulated(module, {"x": x}, cpu=core)[0], strict=True)):
        assert errors(got, x, WEIGHT * (1 + at)).max() < LIMITS[name.partition("-")[2]]


@pytest.mark.parametrize(
    ("arch", "instructions"),
    [
        ("x86-64-v4-bf16", {"dense-bf16": r"vdpbf16ps\t.*%zmm", "sell-q15": r"vpmulhrsw\t.*%zmm"}),
        ("x86-64-v4", {"sell-q7": r"vpmaddubsw\t.*%zmm"}),
        ("x86-64-v3-vnni", {"dense-q7": r"\{vex\}\s+vpdpbusd\t.*%ymm"}),
    ],
)
def test_processors_that_cannot_be_emulated_get_their_instructions(arch, instructions, tmp_path):
    named = {name: name for name in instructions}
    sparsec.compile(
        model_in(named), arch=CPUS[arch].arch, precision=8, layer_formats=named, verify=False, dump_ir=tmp_path
    )
    for name, instruction in instructions.items():
        (product,) = tmp_path.glob(f"3-code/{name.replace('-', '_')}_product_*.s")
        assert re.search(instruction, product.read_text())
