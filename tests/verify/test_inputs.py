"""Generated inputs suit the model, whatever its inputs are called."""

import numpy as np
import pytest

from sparsec.errors import InputError
from sparsec.frontend.onnx.read import read_model
from sparsec.verify import generate_inputs, sizes
from sparsec.verify.inputs import fill
from sparsec.verify.uses import Uses
from tests.graphs import Graph


def generated(g, output, first=sizes.LARGE, **declared):
    uses = Uses(read_model(g.model(output)))
    return fill(uses, next(sizes.guesses(uses, declared, first)), seed=0)


def encoder(ids="input_ids", mask="attention_mask", dimensions=("batch", "sequence")):
    g = Graph()
    flat = g.op("Reshape", g.input(ids, dimensions, "int64"), [0, -1])
    rows = g.op("Gather", g.op("DequantizeLinear", np.ones((11, 4), np.int8), 0.5), flat)
    keep = g.op("Cast", g.op("Unsqueeze", g.input(mask, dimensions, "int64"), [2]), to=1)
    return g, g.op("Mul", rows, keep)


@pytest.mark.parametrize(("ids", "mask"), [("input_ids", "attention_mask"), ("input.1", "onnx::Cast_1")])
@pytest.mark.parametrize("dimensions", [("batch", "sequence"), (None, None)])
def test_ids_span_their_table_and_masks_are_padded(ids, mask, dimensions):
    feeds = generated(*encoder(ids, mask, dimensions))
    assert set(feeds[ids].ravel()) == set(range(11))
    assert feeds[mask].tolist() == [[1] * 37, [1] * 25 + [0] * 12]


def test_each_dynamic_dimension_gets_two_sizes():
    large, small = (generated(*encoder(), first)["input_ids"].shape for first in (sizes.LARGE, sizes.SMALL))
    assert all(one != other for one, other in zip(large, small, strict=True))


def test_a_given_shape_holds_for_every_input():
    g, output = encoder()
    feeds = generate_inputs(read_model(g.model(output)), {"input_ids": (3, 20)})
    assert feeds["attention_mask"].shape == (3, 20)
    assert feeds["attention_mask"].all()


@pytest.mark.parametrize("total", ["total_sequence_length", "past_sequence_length + 1", None])
def test_a_decoders_mask_covers_its_cache(total):
    g = Graph()
    g.input("attention_mask", ["batch_size", total], "int64")
    g.input("input_ids", ["batch_size", "sequence_length"], "int64")
    g.input("position_ids", ["batch_size", "sequence_length"], "int64")
    feeds = generated(g, g.input("past_key_values.0.key", ["batch_size", 4, "past_sequence_length", 8]))
    assert feeds["past_key_values.0.key"].shape == (2, 4, 5, 8)
    assert feeds["attention_mask"].shape == (2, 5 + 37)
    assert feeds["position_ids"][1].tolist() == list(range(5, 42))


def test_formulas():
    g = Graph()
    g.input("a", ["s0", "2*s1 + 1"])
    assert generated(g, g.input("b", ["s0", "s1"]))["a"].shape == (2, 75)


def test_weights_fix_channels_and_features():
    g = Graph()
    image = g.op("Transpose", g.input("image", ["n", "h", "w", "c"]), perm=[0, 3, 1, 2])
    g.op("MatMul", g.input("x", [None, None]), g.random(19, 2))
    feeds = generated(g, g.op("Conv", image, g.random(4, 3, 1, 1)))
    assert (feeds["image"].shape, feeds["x"].shape) == ((2, 64, 96, 3), (2, 19))


@pytest.mark.parametrize(("window", "positions", "size"), [((4, 4), 26, 20), ((2,), 150, 300)])
def test_a_position_table_fixes_the_image_size(window, positions, size):
    g = Graph()
    x = g.input("x", ["batch", "channels", "height", "width"][: 2 + len(window)])
    patches = g.op("Conv", x, g.random(8, 3, *window), strides=window)
    feeds = generated(g, g.op("Add", patches, g.random(1, positions, 8)))
    assert feeds["x"].shape == (2, 3, *[size] * len(window))


def test_a_trial_finds_sizes_that_the_model_takes():
    def at_most(limit):
        def trial(feeds):
            if feeds["input_ids"].shape[1] > limit:
                raise InputError("too long")

        return trial

    g, output = encoder()
    source = read_model(g.model(output))
    assert generate_inputs(source)["input_ids"].shape == (1, 128)
    assert generate_inputs(source, trial=at_most(64))["input_ids"].shape == (1, 42)
    with pytest.raises(InputError, match="too long"):
        generate_inputs(source, trial=at_most(0))
