"""What the GPU cost model chooses, where the choice is not close."""

import pytest

from benchmarks.gpu.device.cases import make_weight
from sparsec import compiler
from sparsec.ops import Layer
from sparsec.options import Options
from tests.graphs import Graph
from tests.networks import specs


def planned(pattern, tokens, dtype="float32", size=2048, **options):
    g = Graph()
    y = g.op("MatMul", g.input("x", [tokens, size], dtype), make_weight(pattern, size, size, dtype).T.astype(dtype))
    plan = compiler.plan(g.model((y, dtype)), Options(target="cuda", **options))
    return specs(plan, Layer)[0]


@pytest.mark.parametrize(
    ("pattern", "tokens", "dtype", "family"),
    [
        ("unstructured 0.7", 1024, "float32", "dense"),
        ("unstructured 0.9", 1024, "float16", "dense"),
        ("unstructured 0.99", 1024, "float32", "csr"),
        ("unstructured 0.98", 1, "float32", "csr"),
        ("unstructured 0.85", 1, "float16", "delta"),
        ("unstructured 0.5", 1, "float16", ("bitmask", "delta")),
        ("unstructured 0.7", 16, "float16", "bitmask"),
        ("blocks 0.9", 1024, "float16", ("bsr", "bell")),
        ("2:4", 1024, "float16", "nm2:4"),
    ],
)
def test_the_choice(pattern, tokens, dtype, family):
    assert planned(pattern, tokens, dtype, 4096 if tokens <= 16 else 2048).plan.format.startswith(family)


def test_dense_says_why():
    reason = planned("unstructured 0.8", 1024, "float16", 1024).plan.reason
    assert "no sparse format is predicted to be faster at 80% zeros; on tensor cores" in reason


def test_two_of_four_in_fp32_says_what_it_needs():
    assert "precision=16" in planned("2:4", 64, size=64, format="2:4").plan.reason


def test_precision_16_takes_an_fp32_file_to_the_sparse_tensor_cores():
    plan = planned("2:4", 1024, precision=16).plan
    assert plan.format == "nm2:4" and "multiplies in fp16" in plan.reason


def test_precision_8_falls_back_to_16_and_says_so():
    assert "multiplies in fp16, as CUDA has no 8-bit kernels" in planned("dense", 64, size=64, precision=8).plan.reason


@pytest.mark.parametrize("scale", [1e6, 1e-7])
def test_weights_beyond_the_range_of_fp16_stay_in_fp32(scale):
    g = Graph()
    model = g.model(g.op("MatMul", g.input("x", [4, 32]), g.random(32, 32, scale=scale)))
    (layer,) = specs(compiler.plan(model, Options(target="cuda", precision=16)), Layer)
    assert not layer.format.stored.half and "fp16 cannot hold its weights" in layer.plan.reason


def test_wgmma_only_where_every_gpu_has_it():
    for arch, family in (("sm_90a", "wgmma"), ("sm_90", "mma"), ("sm_80,sm_90a", "mma")):
        assert planned("2:4", 4096, "float16", 1024, arch=arch).format.dispatch[0][0].family == family


def test_a_dynamic_size_gets_schedules_for_few_and_many_tokens():
    (few, limit), *_, (many, _) = planned("unstructured 0.99", "tokens", format="csr").format.dispatch
    assert (few.family, many.family) == ("rows", "subwarps")
    assert 1 <= limit < 1024


def test_dead_neurons_go_in_whole_chunks():
    g = Graph()
    weight = g.weight(16, 32, 0)
    weight[:, 1:32:3] = 0
    y = g.op("MatMul", g.op("Relu", g.op("MatMul", g.input("x", [4, 16]), weight)), g.weight(32, 8, 0))
    assert [plan.pattern.rows for plan in compiler.plan(g.model(y), Options(target="cuda")).layers] == [24, 8]
