from dataclasses import replace

import numpy as np
import pytest

import sparsec
from sparsec import hardware
from tests.graphs import assert_matches_onnxruntime
from tests.networks import encoder, kernels, sentences

SHAPES = [(1, 1), (1, 5), (3, 7), (1, 64), (1, 65), (2, 77), (8, 40), (1, 200)]


@pytest.fixture(scope="module")
def module():
    return sparsec.compile(encoder(), threads=2)


@pytest.mark.parametrize("threads", [1, 3])
def test_one_module_serves_every_shape(threads):
    assert_matches_onnxruntime(encoder(), *(sentences(*shape) for shape in SHAPES), threads=threads)


@pytest.mark.parametrize(("lanes", "registers"), [(16, 32), (4, 32), (4, 16)])
def test_the_tiles_of_other_instruction_sets(monkeypatch, lanes, registers):
    cpu = replace(hardware.host_cpu(), lanes=lanes, registers=registers)
    monkeypatch.setattr(hardware, "host_cpu", lambda precision=32: cpu)
    assert_matches_onnxruntime(encoder(layers=1, size=16), *(sentences(*shape) for shape in SHAPES), format="sell")


@pytest.mark.parametrize("options", [{"fuse": False}, {"format": "dense"}, {"input_shapes": {"ids": (2, 37)}}])
def test_options_keep_the_answers(options):
    assert_matches_onnxruntime(encoder(), sentences(2, 37), **options)


def test_activations_are_converted_only_at_the_edges(module):
    called = kernels(module, sentences(2, 40))
    inside = called[called.index("to_panels") + 1 : called.index("from_panels")]
    assert (called.count("to_panels"), called.count("from_panels"), called[-1]) == (1, 1, "from_panels")
    assert (inside.count("attention"), inside.count("tile_mask")) == (2, 1)
    assert sum(name.endswith("_layer") for name in inside) == 2 * 4


def test_merged_layers_are_still_listed(module):
    assert len(module.layers) == 2 * 6
    assert [layer.fused for layer in module.layers[:6]] == [
        *[("bias",)] * 3,
        ("bias", "residual", "layer_norm"),
        ("bias", "gelu"),
        ("bias", "residual", "layer_norm"),
    ]


def test_an_empty_batch_gives_an_empty_result(module):
    assert module.run(None, sentences(0, 9))[0].shape == (0, 9, 24)


def test_a_sequence_longer_than_the_position_table_is_refused(module):
    with pytest.raises(sparsec.InputError, match="at most 200"):
        module.run(None, sentences(1, 201))


@pytest.mark.parametrize("token", [50, -51, 2**40])
def test_a_token_outside_the_vocabulary_is_refused(module, token):
    feed = sentences(1, 9)
    feed["ids"][0, 4] = token
    with pytest.raises(sparsec.InputError, match=str(token)):
        module.run(None, feed)
    assert np.isfinite(module.run(None, sentences(1, 9))[0]).all()
