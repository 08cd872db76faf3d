"""A layer's norm runs in the launch of its product, in every kernel family."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import sparsec
from benchmarks.gpu.device.cases import Packed, make_input, make_weight, patterns_for, relative_error
from benchmarks.gpu.trials import build_trial
from sparsec.formats.cuda import Blocks, Csr, DenseRows, Fragments, TwoOfFour
from sparsec.hardware import Gpu
from sparsec.schedules.cuda.direct import Direct
from sparsec.schedules.cuda.layer import schedules_for
from tests.cuda import models
from tests.graphs import Graph, assert_matches_onnxruntime

INPUTS = 64


def normed_trial(schedule, outputs):
    """A function from a number of tokens to the error."""
    stored, (epilogue, apply) = schedule.format, models.normed(outputs)
    module = build_trial([schedule], outputs, INPUTS, Gpu("sm_90a"), epilogue)
    packed = Packed(stored, make_weight(patterns_for(stored)[-1], outputs, INPUTS, stored.dtype))

    def error(tokens):
        x = make_input(tokens, INPUTS, stored.dtype)
        return relative_error(module.run(None, packed.feed(x, 0))[0], apply(x.astype(np.float64) @ packed.weight.T))

    return error


@pytest.mark.parametrize(
    ("schedule", "outputs"),
    [
        (schedules_for(Fragments())[2], 67),
        (schedules_for(Fragments(half=True))[-1], 132),
        (schedules_for(TwoOfFour(half=True), wgmma=True)[1], 132),
        (schedules_for(Blocks(rows=16))[1], 36),
        (schedules_for(Csr(split=True))[0], 67),
        (schedules_for(Csr())[1], 9),
        (schedules_for(DenseRows(half=True))[-1], 36),
        (Direct(DenseRows()), 3),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_each_family_normalises_and_leaves_its_counters_at_zero(emulator, schedule, outputs):
    """Later calls use the counters again, in other roles."""
    error, tile = normed_trial(schedule, outputs), int(schedule.tile.split("x")[1])
    for tokens in (1, tile + 1, tile):
        assert error(tokens) < (1e-3 if schedule.format.half else 1e-5)


def test_one_launch_for_each_layer_in_a_graph_and_from_many_threads(emulator):
    g = Graph()
    x = g.input("x", ["tokens", 40])
    for _ in range(2):
        x = g.op("Tanh", g.layer_norm(g.op("Add", g.op("Relu", g.linear(x, 40, 40)), x), 40))
    feeds = [{"x": g.random(tokens, 40)} for tokens in (3, 70, 3, 3, 70)]
    module = assert_matches_onnxruntime(g.model(x), *feeds, target="cuda", format="dense")
    assert all({"bias", "relu", "residual", "layer_norm"} <= set(layer.fused) for layer in module.layers)
    launches = emulator.variable("kernels_run")
    before, expected = launches.value, [module.run(None, feed)[0] for feed in feeds]
    assert launches.value - before == 2 * len(feeds)
    with ThreadPoolExecutor(4) as pool:
        for got, right in zip(pool.map(lambda feed: module.run(None, feed)[0], feeds * 3), expected * 3, strict=True):
            np.testing.assert_array_equal(got, right)


@pytest.mark.parametrize(
    ("pattern", "replacement", "fault"),
    [
        (r"__threadfence\(\);", "", "race in global memory"),
        (r"__syncthreads\(\);(\s+if [^\n]*\s+__threadfence)", r"\1", "race in global memory"),
        (r"(sparsec_await[^}]*\}\s+)__syncthreads\(\);", r"\1", "race in global memory"),
        (r"seen < count", "seen < count - 1", "race in global memory"),
        (r"total - 1\)", "total)", "did not start at zero"),
        (r"return atomicInc\(counter, total - 1\)", "return atomicInc(counter, total - 1), blockIdx.x", "deadlock"),
    ],
    ids=["fence", "barrier before", "barrier after", "short wait", "no reset", "no ticket"],
)
def test_the_emulator_notices_a_broken_exchange(damage, pattern, replacement, fault):
    damage(pattern, replacement)
    error = normed_trial(schedules_for(DenseRows())[0], 9)
    with pytest.raises(sparsec.ModuleError, match=fault):
        error(1), error(1)
