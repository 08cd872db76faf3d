"""Which format a layer gets, why, and that one module serves both one token and many."""

from dataclasses import replace

import numpy as np
import pytest

from sparsec import compiler
from sparsec.errors import OptionError
from sparsec.formats.few_tokens.base import RowFormat
from sparsec.formats.interleaved import Interleaved
from sparsec.hardware import CPUS
from sparsec.ops import Linear
from sparsec.options import Options
from tests.graphs import Graph, assert_matches_onnxruntime
from tests.matrices import n_of_m
from tests.networks import kernels, specs

SIZE = 384
NAMES = ("encoder.0.up", "encoder.0.down", "head")


def single(weight, tokens=128):
    g = Graph()
    return g.model(g.op("MatMul", g.input("x", [tokens, weight.shape[0]]), weight))


def three_layers(tokens=70, sparsity=0.8):
    g = Graph()
    x = g.input("x", [tokens, 96])
    for name in NAMES:
        x = g.op("Tanh", g.linear(x, 96, 96, sparsity, name=name))
    return g.model(x), {"x": g.random(tokens, 96)}


def planned(model, **options):
    return specs(compiler.plan(model, Options(**options)), Linear)


@pytest.mark.parametrize("arch", ["x86-64-v3", "x86-64-v4", "aarch64"])
@pytest.mark.parametrize(
    ("sparsity", "block", "tokens", "family"),
    [
        (0, (1, 1), 128, "dense"),
        (0.1, (1, 1), 128, "dense"),
        (0, (1, 1), 1, "dense"),
        (0.9, (1, 1), 128, "sell"),
        (0.9, (4, 4), 128, "bsr"),
        (0.9, (4, 1), 128, "bsr"),
        (0.95, (1, 1), 1, "sell"),
    ],
)
def test_the_choice_follows_the_pattern_and_the_token_count(arch, sparsity, block, tokens, family):
    (layer,) = planned(single(Graph().weight(SIZE, SIZE, sparsity, block), tokens), arch=arch)
    assert layer.plan.format.startswith(family)
    assert isinstance(layer.format, RowFormat) == (tokens == 1)
    assert f"{sparsity:.0%} zeros" in layer.plan.reason or block != (1, 1)
    assert "dense" in [candidate.format for candidate in layer.plan.candidates]


@pytest.mark.parametrize(
    "format", ["dense", "csr", "sell", "bsr", "bsr2x2", "ell", "bell", "hyb", "tiles", "bitmask", "csc"]
)
def test_a_format_can_be_forced(format):
    module = assert_matches_onnxruntime(*three_layers(), format=format)
    assert all(layer.format.startswith(format) and "asked for" in layer.reason for layer in module.layers)


def test_n_of_m_is_forced_where_it_fits_and_the_reason_says_where_not():
    (fitting,) = planned(single(n_of_m(np.random.default_rng(0), 64, 64, 2, 4).T), format="2:4")
    (other,) = planned(single(Graph().weight(64, 64, 0.5)), format="2:4")
    assert fitting.plan.format == "nm2:4"
    assert "2:4 cannot hold it, as its zeros do not follow the pattern" in other.plan.reason


def test_the_first_matching_glob_decides():
    globs = {"encoder.0.up": "dense", "encoder.*": "csr"}
    layers = planned(three_layers()[0], format="hyb", layer_formats=globs)
    assert [layer.plan.format for layer in layers] == ["dense", "csr", "hyb"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "crs"}, r"unknown format 'crs'\. Did you mean 'csr'"),
        ({"layer_formats": {"head": "dence"}}, "Did you mean 'dense'"),
        ({"layer_formats": {"encoder.1.up": "dense"}}, "matches no layer. The nearest names are 'encoder.0.up'"),
    ],
)
def test_a_slip_is_refused_with_near_matches(options, message):
    with pytest.raises(OptionError, match=message):
        planned(three_layers()[0], **options)


def decoder_block(sparsity, cached):
    """A gated layer, and a residual with a norm. Inputs shaped like a cache mark a model that generates text."""
    g = Graph()
    x = g.input("x", ["batch", "tokens", 256])
    hidden = g.op("Mul", g.op("Tanh", g.linear(x, 256, 700, sparsity)), g.linear(x, 256, 700, sparsity))
    outputs = [g.layer_norm(g.op("Add", g.linear(hidden, 700, 256, sparsity), x), 256)]
    names = ("keys", "values")[: 2 * cached]
    outputs += [g.op("Neg", g.input(name, ["batch", 2, "past", 4])) for name in names]
    return g.model(*outputs), lambda count: {"x": g.random(1, count, 256)} | {n: g.random(1, 2, 3, 4) for n in names}


def test_a_model_that_generates_switches_between_two_copies_at_run_time(monkeypatch):
    monkeypatch.setattr("sparsec.methods.cpu.second_copy._WORTH_A_COPY", 0)  # a layer this small gains little
    model, feed = decoder_block(0.9, cached=True)
    module = assert_matches_onnxruntime(model, *map(feed, (1, 2, 4, 5, 8, 9, 70)))
    assert all("a second copy" in layer.reason for layer in module.layers)
    assert sum(name.startswith("few_or") for name in kernels(module, feed(1))) == 2


def test_a_model_that_reads_whole_sequences_holds_its_weights_once():
    assert not any(layer.second_copy for layer in planned(decoder_block(0.9, cached=False)[0]))


def test_a_layer_whose_batch_varies_serves_one_token_from_its_only_copy():
    weight = Graph().weight(2100, 2100, 0.9)
    (layer,) = planned(single(weight, "batch"), arch="x86-64-v3")
    assert isinstance(layer.format, Interleaved)
    assert layer.plan.bytes < weight.nbytes / 7
    model, _ = three_layers(sparsity=0.9)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    assert_matches_onnxruntime(model, *({"x": Graph().random(count, 96)} for count in (1, 2, 30, 65)))


def test_dense_weights_are_never_held_twice():
    model, feed = decoder_block(0, cached=True)
    module = assert_matches_onnxruntime(model, *map(feed, (1, 3, 70)))
    assert sum(layer.bytes for layer in module.layers) < 1.05 * 4 * 3 * 256 * 700


def test_only_a_layer_after_a_relu_keeps_a_copy_by_column():
    g = Graph()
    x = g.input("x", [1, 1536])
    for activation in ("Relu", "Tanh", "Tanh"):
        x = g.op(activation, g.linear(x, 1536, 1536, 0.9))
    assert [layer.plan.format for layer in planned(g.model(x), arch="x86-64-v3")] == ["sell", "csc+sell", "sell"]


def test_bands_are_cut_by_non_zeros_and_the_plan_reports_the_imbalance():
    skewed = Graph().weight(SIZE, 2048, 0.1)
    skewed[:, 200:] *= np.random.default_rng(0).random((SIZE, 1848)) < 0.01
    (even,) = planned(single(skewed, 64), threads=2, format="sell")
    (narrow,) = planned(single(skewed[:, :8], 64), threads=2, format="sell")
    assert 1 <= even.plan.imbalance < 1.1
    assert narrow.plan.imbalance == 2


def test_a_larger_cache_gets_larger_tiles():
    model, cpu = single(Graph().weight(SIZE, SIZE, 0.8)), CPUS["x86-64-v3"]
    plans = (compiler.plan(model, Options(format="sell"), replace(cpu, l1_bytes=size << 10)) for size in (32, 48))
    small, large = (specs(plan, Linear)[0].format.tile for plan in plans)
    assert small < large
