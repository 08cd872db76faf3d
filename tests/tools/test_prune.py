import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import numpy_helper

from sparsec.errors import InputError, OptionError
from sparsec.frontend.onnx.read import read_model
from sparsec.sparsity.matrix import Matrix
from sparsec.sparsity.pattern import find_pattern
from sparsec.tools.prune import prune
from sparsec.tools.pruning import writing
from sparsec.tools.pruning.patterns import choose_zeros, parse_rule
from sparsec.tools.pruning.weights import stored
from tests.graphs import Graph, onnxruntime_outputs


@pytest.fixture
def out(tmp_path):
    return tmp_path / "pruned.onnx"


def stack(*weights):
    g = Graph()
    weights = weights or [g.random(32, 32) for _ in range(4)]
    x = g.input("x", ["batch", len(weights[0])])
    for number, weight in enumerate(weights):
        x = g.op("MatMul", x, weight, name=f"layer{number}")
    return g.model(x)


def tensor(path, name):
    return stored(read_model(path), name)


def test_the_smallest_weights_go(out):
    result = prune(stack(np.float32([[1, -5], [-2, 4]])), out, sparsity=0.5, include="*")
    assert tensor(out, "c0").tolist() == [[0, -5], [0, 4]]
    assert (result.sparsity, result.file_bytes) == (0.5, out.stat().st_size)


def test_first_and_last_layers_are_left_alone(out):
    result = prune(stack(), out, sparsity=0.75)
    assert [(layer.sparsity, layer.skipped) for layer in result.layers] == [
        (0, "first layer"),
        (0.75, None),
        (0.75, None),
        (0, "last layer"),
    ]
    assert "retraining" in result.advice[0]


def test_a_tied_embedding_and_a_depthwise_filter_are_left_alone(out):
    g = Graph()
    table = g.constant(g.random(8, 8))
    x = g.linear(g.op("Gather", table, g.input("ids", [1, 4, 5], "int64")), 8, 8, 0)
    x = g.op("MatMul", x, g.op("Transpose", table))
    x = g.op("Conv", x, g.random(4, 1, 3, 3), group=4)
    x = g.op("Conv", g.op("Conv", x, g.random(4, 4, 1, 1)), g.random(4, 4, 1, 1))
    result = prune(g.model(x), out, sparsity=0.5)
    assert [layer.skipped for layer in result.layers] == ["first layer", "embedding", "depthwise", None, "last layer"]


def test_include_and_exclude_take_layer_and_weight_names(out):
    result = prune(stack(), out, sparsity=0.5, include=["layer[01]", "c3"], exclude="layer1")
    assert [layer.skipped for layer in result.layers] == [None, "excluded", "not included", None]


def test_global_ranking_takes_more_from_the_weaker_layer(out):
    g = Graph()
    model = stack(g.random(16, 16, scale=100), g.random(16, 16, scale=0.01))
    result = prune(model, out, sparsity=0.5, include="*", global_ranking=True)
    assert result.sparsity == 0.5
    assert result.layers[0].sparsity < 0.02


@pytest.mark.parametrize(
    ("pattern", "sparsity", "kind"),
    [("4x1", 0.8, "block 4x1"), ("1x4", 0.8, "block 1x4"), ("2:4", None, "2:4"), ("channels", 0.5, "channel")],
)
@pytest.mark.parametrize("form", ["matmul", "gemm", "transposed", "left", "half", "masked", "conv"])
def test_patterns_follow_the_layers_axes_however_it_is_stored(out, form, pattern, sparsity, kind):
    g = Graph()
    weight = g.random(48, 64)  # outputs, inputs
    flipped = form in ("matmul", "half")
    values = weight.reshape(48, 64, 1, 1) if form == "conv" else weight.T if flipped else weight
    w = g.constant(values.astype(np.float16) if form == "half" else values)
    x = g.input("x", {"left": [64, 3], "conv": [1, 64, 2, 2]}.get(form, [3, 64]))
    y = {
        "matmul": lambda: g.op("MatMul", x, w),
        "gemm": lambda: g.op("Gemm", x, w, transB=1),
        "transposed": lambda: g.op("MatMul", x, g.op("Transpose", g.op("Identity", w))),
        "left": lambda: g.op("MatMul", w, x),
        "half": lambda: g.op("MatMul", x, g.op("Cast", w, to=1)),
        "masked": lambda: g.op("Gemm", x, g.op("Mul", np.ones_like(weight), w), transB=1),
        "conv": lambda: g.op("Conv", x, w),
    }[form]()
    prune(g.model(y), out, sparsity=sparsity, pattern=pattern, include="*")
    pruned = tensor(out, w)
    assert pruned.dtype == (np.float16 if form == "half" else np.float32)
    assert find_pattern(Matrix(pruned.T if flipped else pruned.reshape(48, 64))).kind == kind


def test_groups_of_a_convolution_run_along_its_input_channels(out):
    g = Graph()
    prune(g.model(g.op("Conv", g.input("x", [1, 8, 5, 5]), g.random(6, 8, 3, 3))), out, pattern="2:4", include="*")
    assert (np.count_nonzero(tensor(out, "c0").reshape(6, 2, 4, 9), axis=2) == 2).all()


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.integers(1, 19), st.integers(1, 19), st.floats(0, 0.99), st.integers(1, 3))
def test_counts_are_exact_even_among_equal_weights(rows, columns, sparsity, levels):
    scores = np.random.default_rng(0).integers(0, levels, (rows, columns)).astype(np.float32)
    (goes,) = choose_zeros([scores], parse_rule("unstructured", sparsity))
    assert goes.sum() == round(sparsity * scores.size)
    assert scores[goes].max(initial=0) <= scores[~goes].min(initial=levels)
    (goes,) = choose_zeros([scores], parse_rule("rows", sparsity))
    assert (goes.sum(axis=1) == round(sparsity * columns)).all()
    (goes,) = choose_zeros([scores], parse_rule("2:4", None))
    assert ((~goes).sum(axis=1) == columns // 4 * 2 + min(columns % 4, 2)).all()
    (goes,) = choose_zeros([scores], parse_rule("4x4", sparsity))
    assert (goes == goes[::4, ::4].repeat(4, 0).repeat(4, 1)[:rows, :columns]).all()


def test_calibration_keeps_the_weights_of_strong_features(out):
    g = Graph()
    model = stack(g.random(32, 32))
    inputs = {"x": g.random(20, 32) * np.float32([100] * 8 + [0.01] * 24)}
    result = prune(model, out, sparsity=0.75, include="*", calibration=inputs)
    assert result.drift[0].relative_error < 0.01
    assert np.count_nonzero(tensor(out, "c0")[:8]) > 250
    with pytest.raises(InputError, match="one array for each of x"):
        prune(model, out, sparsity=0.5, include="*", calibration={"y": inputs["x"]})


def test_drift_is_the_change_of_the_outputs(out):
    model = stack(np.float32([[3, 0], [0, 4]]))
    (drift,) = prune(model, out, sparsity=0.75, include="*", calibration={"x": [[1, 1]]}).drift
    assert (drift.relative_error, drift.cosine, drift.largest_change) == pytest.approx((0.6, 0.8, 3))


def test_sparse_initializers_are_smaller_and_mean_the_same(out):
    small = out.with_name("small.onnx")
    prune(stack(), out, sparsity=0.9, include="*")
    prune(stack(), small, sparsity=0.9, include="*", sparse_initializers=True)
    assert small.stat().st_size < 0.4 * out.stat().st_size
    feeds = {"x": Graph().random(2, 32)}
    np.testing.assert_array_equal(*(onnxruntime_outputs(onnx.load(path), feeds) for path in (out, small)))
    assert prune(small, out, sparsity=0.95, include="*").sparsity == pytest.approx(0.95, abs=1e-3)


def test_a_large_model_gets_external_data_and_metadata_is_kept(out, monkeypatch):
    monkeypatch.setattr(writing, "_INLINE_BYTES", 0)
    model = stack()
    onnx.helper.set_model_props(model, {"labels": "cat,dog"})
    before = model.SerializeToString()
    prune(model, out, sparsity=0.5)
    assert model.SerializeToString() == before
    assert sorted(file.name for file in out.parent.iterdir()) == ["pruned.onnx", "pruned.onnx.data"]
    loaded = onnx.load(out)
    assert loaded.metadata_props[0].value == "cat,dog"
    assert [(numpy_helper.to_array(t) == 0).mean() for t in loaded.graph.initializer] == [0, 0.5, 0.5, 0]


def test_the_input_is_never_overwritten(tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(stack(), path, save_as_external_data=True, location="weights")
    (tmp_path / "link.onnx").symlink_to(path)
    for name in ("model.onnx", "link.onnx", "weights"):
        with pytest.raises(OptionError, match="never overwritten"):
            prune(path, tmp_path / name, sparsity=0.5)


def test_an_interruption_leaves_the_old_file_and_nothing_else(out, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    out.write_text("old")
    monkeypatch.setattr("sparsec.tools.prune.measure_drift", interrupt)
    with pytest.raises(KeyboardInterrupt):
        prune(stack(), out, sparsity=0.5)
    assert (list(out.parent.iterdir()), out.read_text()) == ([out], "old")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"sparsity": 1.5}, "not 1.5"),
        ({"sparsity": float("nan")}, "not nan"),
        ({}, "needs a sparsity"),
        ({"pattern": "5:4"}, "N must be less than M"),
        ({"pattern": "2:4", "sparsity": 0.9}, "means a sparsity of 0.5"),
        ({"pattern": "2:4", "global_ranking": True}, "cannot be global"),
        ({"pattern": "0x4", "sparsity": 0.5}, "between 1 and"),
        ({"pattern": "zigzag", "sparsity": 0.5}, "unknown pattern"),
        ({"sparsity": 0.5, "include": "layr1"}, "did you mean 'layer1'"),
        ({"sparsity": 0.5, "exclude": "layer"}, r"did you mean '\*layer\*'"),
        ({"sparsity": 0.5, "pattern": None}, "unknown pattern"),
        ({"sparsity": 0.5, "exclude": "layer[12]"}, "no layer is left"),
    ],
)
def test_an_impossible_request_gets_one_line(out, options, words):
    with pytest.raises(OptionError, match=words) as caught:
        prune(stack(), out, **options)
    assert "\n" not in str(caught.value)
    assert not out.exists()


def test_an_output_must_be_named():
    with pytest.raises(OptionError, match="file's name"):
        prune(stack(), None, sparsity=0.5)
