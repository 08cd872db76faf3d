"""Each format's kernel against numpy, at the edges of its tiles, with the tile shapes of every processor."""

from dataclasses import replace

import numpy as np
import pytest

from sparsec.epilogues import Bias
from sparsec.formats.few_tokens.gathered import CscOrSell
from sparsec.formats.interleaved import Interleaved
from sparsec.formats.sliced import Sell
from sparsec.hardware import CPUS, host_cpu
from sparsec.ops import Linear
from sparsec.plan import Origin
from sparsec.sparsity.matrix import Matrix
from sparsec.tuner.trial import Task
from tests.matrices import scattered, uneven, weights_for
from tests.methods import panel_formats, row_formats, trial_of
from tests.modules import run_emulated

HOST = host_cpu()
WIDE = replace(HOST, lanes=16, registers=32)  # AVX-512's tiles, in this machine's instructions
NEON = CPUS["aarch64"]


def one_of_each(formats):
    """Those that differ in their code: by more than the tile, or for N:M in the size of the word."""

    def code(format):
        return type(format), *(getattr(format, field, None) for field in ("block", "height", "index", "word"))

    return list({code(format): format for format in formats[::-1]}.values())


def neon_sample():
    """One of each class, as emulation is slow."""
    return {type(format): format for format in panel_formats(NEON)}.values()


def cases(formats_of):
    return [
        pytest.param(cpu, format, id=f"{label}-{format}")
        for label, cpu in (("host", HOST), ("wide", WIDE))
        for format in one_of_each(formats_of(cpu))
    ]


def build(format, cpu, weight, tokens, stored="float32"):
    bias = np.arange(len(weight), dtype=np.float32) / len(weight)
    origin = Origin("layer", "MatMul", weight.shape, 0, 0)
    layer = Linear(origin=origin, weight=Matrix(weight), epilogue=(Bias(bias),), stored=stored)
    task = Task(layer, [(tokens, weight.shape[1])], (tokens, len(weight)))
    return trial_of(task, format, cpu), lambda x: x.astype(float) @ weight.T + bias


def check(format, cpu, weight, tokens, zeros=0.0, stored="float32"):
    module, reference = build(format, cpu, weight, tokens, stored)
    x = scattered(np.random.default_rng(tokens), tokens, weight.shape[1], zeros)
    feed = {"input0": x}
    (got,) = run_emulated(module, feed)[0] if cpu is NEON else module.with_threads(2).run(None, feed)
    np.testing.assert_allclose(got, reference(x), atol=2e-4, err_msg=f"{weight.shape}, {tokens} tokens")


@pytest.mark.parametrize(("cpu", "format"), cases(panel_formats))
def test_panel_kernels(cpu, format):
    tile = getattr(format, "tile", 128)
    rng = np.random.default_rng(0)
    small, whole, large = (
        list(weights_for(format, rng, [shape])) for shape in ((5, tile - 1), (16, tile), (67, 2 * tile + 1))
    )
    for weight in [large[0], small[1], whole[-1]][: 3 if cpu is HOST else 1]:
        check(format, cpu, weight, 65)


@pytest.mark.parametrize("cpu", [HOST, WIDE], ids=["host", "wide"])
@pytest.mark.parametrize("tokens", [2, 23, 32])
def test_narrow_panels_take_several_rows_at_once(cpu, tokens):
    weight = uneven(np.random.default_rng(0), 77, 300)
    for format in (Sell(height=cpu.lanes // 8, tile=112), Interleaved(tile=112)):
        check(format, cpu, weight, tokens)


@pytest.mark.parametrize(("cpu", "format"), cases(lambda cpu: row_formats(cpu, 2)))
def test_few_token_kernels(cpu, format):
    weights = list(weights_for(format, np.random.default_rng(0), [(1, 3), (33, 65), (1100, 131)]))
    for number, tokens in ((8, 1), (4, 197), (9, 3), (0, 1), (7, 1))[: 5 if cpu is HOST else 2]:
        check(format, cpu, weights[number], tokens, zeros=0.5)


@pytest.mark.parametrize("format", [*neon_sample(), *row_formats(NEON, 2)], ids=repr)
def test_neon(format):
    weight = next(weights_for(format, np.random.default_rng(0), [(37, 261)]))
    check(format, NEON, weight, 65 if format in panel_formats(NEON) else 1)


@pytest.mark.parametrize("zeros", [0, 0.6, 0.8, 1])
def test_the_switch_on_the_input_density_gives_the_same_answer_on_both_sides(zeros):
    check(CscOrSell(), HOST, scattered(np.random.default_rng(0), 100, 300, 0.9), 1, zeros)


@pytest.mark.parametrize(
    ("format", "stored"), list(zip(row_formats(HOST, 2), ["int8", "float16", "bfloat16"] * 4, strict=False))
)
def test_few_token_kernels_read_narrow_weights(format, stored):
    check(format, HOST, np.round(3 * scattered(np.random.default_rng(0), 70, 90, 0.6)), 1, stored=stored)


@pytest.mark.parametrize("format", row_formats(HOST, 2), ids=repr)
def test_a_nan_weight_shows_even_when_its_input_is_zero(format):
    weight = scattered(np.random.default_rng(0), 40, 50, 0.7)
    weight[3, 7] = np.nan
    module, _ = build(format, HOST, weight, 1)
    (got,) = module.run(None, {"input0": np.zeros((1, 50), np.float32)})
    assert np.flatnonzero(np.isnan(got)).tolist() == [3]
