import numpy as np
import pytest

import sparsec
from sparsec import compiler
from sparsec.frontend.onnx.read import read_model
from sparsec.options import Options
from sparsec.passes.lower.padding import padding_of
from sparsec.verify import verify
from tests.graphs import Graph, assert_matches_onnxruntime, onnxruntime_outputs
from tests.networks import LOWEST, join_heads, padding_mask, self_attention, split_heads

HEADS, SIZE = 2, 8
FEATURES = HEADS * SIZE
SHAPE = ("batch", "sequence")


def embedded(g, shape=SHAPE):
    ids, mask = g.input("ids", shape, "int64"), g.input("mask", shape, "int64")
    places = g.op("Gather", g.random(99, FEATURES), g.op("Slice", np.arange(99), [0], g.op("Shape", ids, start=1)))
    return g.layer_norm(g.op("Add", g.op("Gather", g.random(50, FEATURES), ids), places), FEATURES), mask


def encoded(g, additive=padding_mask, shape=SHAPE):
    x, mask = embedded(g, shape)
    added = additive(g, mask)
    for _ in range(2):
        x = g.layer_norm(g.op("Add", self_attention(g, x, HEADS, SIZE, added, 0.5), x), FEATURES)
        x = g.op("Add", g.linear(g.op("Relu", g.linear(x, FEATURES, 24, 0.5)), 24, FEATURES, 0.5), x)
    return x, mask


def mild(g, mask):
    return g.op("Mul", g.op("Sub", 1.0, g.op("Cast", g.op("Unsqueeze", mask, [1, 2]), to=1)), -10000.0)


def causal(g, mask):
    """A query of left padding sees no key."""
    square = g.op("Expand", 1.0, g.op("Concat", *[g.op("Shape", mask, start=1)] * 2, axis=0))
    seen = g.op("Mul", g.op("Trilu", square, upper=0), g.op("Cast", g.op("Unsqueeze", mask, [1, 2]), to=1))
    return g.op("Where", g.op("Greater", seen, 0.0), 0.0, LOWEST)


def biased(g, mask):
    """Each head has a bias for each pair of places, so holes must not close."""
    length = g.op("Shape", mask, start=1)
    bias = g.op("Slice", g.random(HEADS, 99, 99), [0, 0], g.op("Concat", length, length, axis=0), [1, 2])
    return g.op("Add", bias, padding_mask(g, mask))


def batch(length, rows=6):
    """Whole, padded on the right, on the left, with holes, all padding, and one token."""
    at, rng = np.arange(length), np.random.default_rng(length)
    mask = [at >= 0, at < length // 2, at > length // 3, (rng.random(length) < 0.5) | (at == 1), at < 0, at == 0]
    return {
        "ids": rng.integers(50, size=(rows, length)),
        "mask": np.array(mask[-rows:] if rows > 1 else mask[2:3], "i8"),
    }


def all_padding():
    return {"ids": np.ones((2, 5), "i8"), "mask": np.zeros((2, 5), "i8")}


def column(g, mask):
    return g.op("Cast", g.op("Unsqueeze", mask, [2]), to=1)


def masked_mean(g, x, mask):
    weights = g.op("Expand", column(g, mask), g.op("Shape", x))
    totals = [g.op("ReduceSum", tensor, [1], keepdims=0) for tensor in (g.op("Mul", x, weights), weights)]
    return g.op("Div", totals[0], g.op("Max", totals[1], 1e-9))


def last_token(g, x, mask):
    last = g.op("Max", g.op("Sub", g.op("ReduceSum", mask, [1]), 1), 0)
    return g.op("GatherND", x, last, batch_dims=1)


POOLINGS = {
    "first": lambda g, x, _: g.linear(g.op("Gather", x, 0, axis=1), FEATURES, 3, 0),
    "slice": lambda g, x, _: g.op("Slice", x, [0], [1], [1]),
    "last": last_token,
    "mean": masked_mean,
    "max": lambda g, x, mask: g.op("ReduceMax", g.op("Where", g.op("Equal", column(g, mask), 0.0), -9.0, x), [1]),
    "product": lambda g, x, mask: g.op("MatMul", g.op("Transpose", column(g, mask), perm=(0, 2, 1)), x),
}


@pytest.mark.parametrize(
    ("pooling", "additive"),
    [("first", causal), ("first", mild), ("slice", padding_mask), ("last", causal), ("mean", biased)]
    + [(name, padding_mask) for name in ("max", "product")],
)
def test_padding_is_skipped_where_no_output_depends_on_it(pooling, additive):
    g = Graph()
    model = g.model(POOLINGS[pooling](g, *encoded(g, additive)))
    tolerance = 2e-3 if additive is mild else 2e-5  # a row that is all padding adds -10000 to every score
    module = assert_matches_onnxruntime(model, batch(7), batch(70), batch(9, 1), all_padding(), tolerance=tolerance)
    assert module.padding.skipped
    assert module.run(None, {name: np.zeros((0, 4), "i8") for name in ("ids", "mask")})[0].shape[0] == 0


def test_hidden_tokens_are_never_computed():
    g = Graph()
    x, mask = g.input("x", [*SHAPE, FEATURES]), g.input("mask", SHAPE, "int64")
    y = self_attention(g, g.linear(x, FEATURES, FEATURES), HEADS, SIZE, padding_mask(g, mask))
    model, flags = g.model(masked_mean(g, y, mask)), batch(30)["mask"]
    clean = {"x": g.random(6, 30, FEATURES), "mask": flags}
    module = assert_matches_onnxruntime(model, clean)
    poisoned = clean | {"x": np.where(flags[..., None] > 0, clean["x"], np.nan)}
    np.testing.assert_array_equal(module.run(None, poisoned)[0], module.run(None, clean)[0])


@pytest.mark.parametrize(
    ("additive", "shape"), [(padding_mask, SHAPE), (causal, SHAPE), (mild, (6, 40)), (biased, (1, 40))]
)
def test_on_request_the_outputs_of_hidden_tokens_are_zero(additive, shape):
    g = Graph()
    x, _ = encoded(g, additive, shape)
    model = g.model(x, g.op("Gather", x, 0, axis=1), g.op("Squeeze", g.linear(x, FEATURES, 1, 0), [2]))
    module = sparsec.compile(model, skip_padding=True)
    assert module.padding.skipped
    for feed in (batch(40), batch(3), all_padding()) if shape == SHAPE else (batch(*shape[::-1]),):
        (states, first, scores), right = module.run(None, feed), onnxruntime_outputs(model, feed)
        real = feed["mask"] > 0
        for got, wanted in ((states, right[0]), (scores, right[2])):
            np.testing.assert_allclose(got[real], wanted[real], atol=1e-4)
            assert not got[~real].any()
        np.testing.assert_allclose(first, right[1], atol=1e-2 if additive is mild else 1e-4)


def test_rotary_and_normalised_heads_keep_their_places():
    g = Graph(opset=23)
    x, mask = embedded(g)
    q, k, v = (split_heads(g, g.linear(x, FEATURES, FEATURES, 0.5), HEADS, SIZE) for _ in range(3))
    places = g.op("Expand", g.op("Slice", np.arange(99), [0], g.op("Shape", mask, start=1)), g.op("Shape", mask))
    tables = g.random(2, 99, SIZE // 2)
    q, k = (g.op("RotaryEmbedding", g.op("RMSNormalization", y, g.random(SIZE)), *tables, places) for y in (q, k))
    scores = g.op("Add", g.op("MatMul", q, g.op("Transpose", k, perm=(0, 1, 3, 2))), padding_mask(g, mask))
    y = join_heads(g, g.op("MatMul", g.op("Softmax", scores, axis=-1), v), FEATURES)
    module = assert_matches_onnxruntime(g.model(masked_mean(g, y, mask)), batch(7), batch(50))
    assert module.padding.skipped


def test_padding_that_is_given_as_lengths():
    g = Graph()
    x = g.op("Gather", g.random(50, FEATURES), g.input("ids", [3, 9], "int64"))
    weights = g.weight(FEATURES, 3 * FEATURES, 0.5), g.random(3 * FEATURES)
    y = g.op("Attention", x, *weights, g.input("lengths", [3], "int32"), num_heads=HEADS, domain="com.microsoft")
    feed = {"ids": g.rng.integers(50, size=(3, 9)), "lengths": np.int32([9, 2, 5])}
    (states,) = sparsec.compile(g.model(y), skip_padding=True, inputs=feed).run(None, feed)
    assert states.any(axis=2).sum(axis=1).tolist() == [9, 2, 5]


def test_it_says_why_padding_is_computed():
    g = Graph()
    x, _ = encoded(g)
    module = assert_matches_onnxruntime(g.model(x), batch(9))
    assert not module.padding.skipped
    assert "skip_padding=True" in module.padding.reason
    assert "not fused" in padding_of(compiler.plan(g.model(x), Options(fuse=False)).ir_module, True).reason
    plain_mean = g.model(g.op("ReduceMean", x, [1]))
    with pytest.warns(sparsec.SparsecWarning, match="its mean reads the hidden tokens"):
        assert not assert_matches_onnxruntime(plain_mean, batch(9), skip_padding=True).padding.skipped


def test_asking_without_a_mask_warns():
    g = Graph()
    model = g.model(self_attention(g, g.input("x", [2, 5, FEATURES]), HEADS, SIZE))
    with pytest.warns(sparsec.SparsecWarning, match="padding mask"):
        sparsec.compile(model, skip_padding=True)


def test_dynamic_quantisation_sees_hidden_tokens_so_it_must_be_asked():
    g = Graph()
    x, mask = encoded(g)
    levels, scale, zero = g.op("DynamicQuantizeLinear", x, outputs=3)
    sums = g.op("MatMulInteger", levels, g.rng.integers(-60, 60, (FEATURES, 32)).astype(np.int8), zero)
    model = g.model(masked_mean(g, g.op("Mul", g.op("Cast", sums, to=1), g.op("Mul", scale, 0.01)), mask))
    assert "quantises dynamically" in sparsec.compile(model).padding.reason
    assert assert_matches_onnxruntime(model, batch(20), skip_padding=True, verify=True, tolerance=0.03).padding.skipped


def test_verification_does_not_excuse_zeros_for_real_tokens(tmp_path, monkeypatch):
    g = Graph()
    model = g.model(encoded(g)[0])
    sparsec.compile(model, skip_padding=True).save(tmp_path / "module")
    module = sparsec.load(tmp_path / "module")
    assert not verify(read_model(model), module, batch(12)).skipped
    run = sparsec.Module.run

    def losing_a_token(*arguments):
        results = run(*arguments)
        results[0][0, 3] = 0
        return results

    monkeypatch.setattr(sparsec.Module, "run", losing_a_token)
    with pytest.raises(sparsec.VerificationError, match="does not mark as padding"):
        verify(read_model(model), module, batch(12))


def test_a_mask_that_the_file_reduces_to_lengths_hides_the_last_tokens():
    """As onnxruntime's optimiser can write it. Left padding and holes then mean the same as right padding."""
    g, fused = Graph(), {"domain": "com.microsoft"}
    ids, mask = (g.input(name, SHAPE, "int32") for name in ("ids", "mask"))
    tables = g.random(50, FEATURES), g.random(99, FEATURES), "", *g.random(2, FEATURES)
    x, lengths = g.op("EmbedLayerNormalization", ids, "", *tables, mask, outputs=2, **fused)
    weights = g.weight(FEATURES, 3 * FEATURES, 0.5), g.random(3 * FEATURES)
    model = g.model(g.op("Attention", x, *weights, lengths, num_heads=HEADS, mask_filter_value=LOWEST, **fused))
    feed = {name: array.astype(np.int32) for name, array in batch(33).items()}
    assert_matches_onnxruntime(model, feed)
    counted = np.arange(33) < feed["mask"].sum(1, keepdims=True)
    (got,), (right,) = sparsec.compile(model, skip_padding=True).run(None, feed), onnxruntime_outputs(model, feed)
    np.testing.assert_allclose(got, right * counted[..., None], atol=1e-4)
