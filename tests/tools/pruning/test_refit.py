import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sparsec
from sparsec.frontend.onnx.read import read_model
from sparsec.tools.pruning.grids import choose_grid, weight_levels, weight_steps
from sparsec.tools.pruning.patterns import Rule
from sparsec.tools.pruning.rows import sample_rows
from sparsec.tools.pruning.sites import find_sites
from sparsec.tools.pruning.solver import Problem, Solver
from sparsec.tools.pruning.weights import find_weights
from tests.compressible import (
    convolutional,
    correlated,
    network_of,
    perceptron,
    pictures,
    relative_error,
    texts,
    transformer,
)
from tests.graphs import Graph, onnxruntime_outputs

MODELS = {
    "perceptron": (perceptron, lambda count, seed: {"x": correlated(4 * count, 32, seed)}),
    "convolutional": (convolutional, pictures),
    "transformer": (transformer, texts),
}


def errors_of(tmp_path, name, **arguments):
    """On unseen inputs, without refitting and with it."""
    model, data = MODELS[name][0](), MODELS[name][1]
    errors, unseen = [], data(64, 1)
    for refit in (False, True):
        path = tmp_path / "pruned.onnx"
        result = sparsec.prune(model, path, calibration=data(128, 0), refit=refit, compare=False, **arguments)
        answers = (onnxruntime_outputs(each, unseen)[0] for each in (onnx.load(path), model))
        errors.append(relative_error(*answers))
    return errors, result, read_model(path)


@pytest.mark.parametrize("name", MODELS)
def test_refitting_halves_the_error_on_unseen_inputs(tmp_path, name):
    (plain, refitted), result, _ = errors_of(tmp_path, name, sparsity=0.7, include="*")
    assert refitted < plain / 2
    assert [layer.sparsity for layer in result.layers] == pytest.approx([0.7] * len(result.layers), abs=0.01)


@pytest.mark.parametrize(
    ("pattern", "sparsity", "holds"),
    [
        ("rows", 0.75, lambda kept: (kept.sum(axis=1) == 32).all()),
        ("2:4", None, lambda kept: (kept.reshape(-1, 4).sum(axis=1) == 2).all()),
        ("1x4", 0.75, lambda kept: np.isin(kept.reshape(-1, 4).sum(axis=1), (0, 4)).all()),
        ("4x4", 0.75, lambda kept: np.isin(kept.reshape(32, 4, 32, 4).sum(axis=(1, 3)), (0, 16)).all()),
        ("channels", 0.5, lambda kept: kept.all(axis=1).sum() == kept.any(axis=1).sum() == 64),
    ],
)
def test_every_pattern_is_kept_and_gains(tmp_path, pattern, sparsity, holds):
    arguments = {"pattern": pattern, "sparsity": sparsity, "include": ["first", "middle"]}
    (plain, refitted), _, source = errors_of(tmp_path, "perceptron", **arguments)
    assert holds(find_weights(source)[1].matrix(source) != 0)
    assert refitted < plain


def test_a_global_ranking_keeps_its_total(tmp_path):
    (plain, refitted), result, _ = errors_of(tmp_path, "perceptron", sparsity=0.8, global_ranking=True, include="*")
    assert result.sparsity == pytest.approx(0.8, abs=0.005)
    assert len({round(layer.sparsity, 2) for layer in result.layers}) > 1
    assert refitted < plain / 2


def test_a_shared_weight_is_pruned_with_a_warning(tmp_path):
    g = Graph()
    weight = g.constant(g.random(32, 32))
    model = g.model(g.op("MatMul", g.op("Relu", g.op("MatMul", g.input("x", ["batch", 32]), weight)), weight))
    data = {"x": correlated(64, 32)}
    with pytest.warns(sparsec.SparsecWarning, match="not refitted"):
        result = sparsec.prune(model, tmp_path / "out.onnx", sparsity=0.5, include="*", calibration=data, refit=True)
    assert result.sparsity == 0.5


def test_refitting_needs_inputs(tmp_path):
    with pytest.raises(sparsec.OptionError, match="needs calibration"):
        sparsec.prune(perceptron(), tmp_path / "out.onnx", sparsity=0.5, refit=True)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(*[st.integers(1, 3)] * 2, st.integers(1, 2)), min_size=1, max_size=2),
    st.sampled_from(["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]),
)
def test_a_convolutions_rows_times_its_matrix_give_its_output(axes, auto_pad):
    g, (window, strides, dilations) = Graph(), zip(*axes, strict=True)
    explicit = {"pads": [1, 0, 2, 1][: 2 * len(axes)], "dilations": dilations} if auto_pad == "NOTSET" else {}
    feeds = {"x": g.random(2, 3, *[7, 8][: len(axes)])}
    x = g.input("x", feeds["x"].shape)
    model = g.model(g.op("Conv", x, g.random(5, 3, *window), strides=strides, auto_pad=auto_pad, **explicit))
    source = read_model(model)
    (site,) = find_sites(source, find_weights(source))
    ours = sample_rows(site, [feeds], [feeds], 5).inputs([feeds]) @ site.weight.matrix(source).T
    np.testing.assert_allclose(ours, np.moveaxis(onnxruntime_outputs(model, feeds)[0], 1, -1).reshape(-1, 5), atol=1e-4)


def test_padding_is_left_out_of_the_rows():
    source, feeds = read_model(transformer()), texts(8)
    site = find_sites(source, find_weights(source))[0]
    values = {site.weight.activation: np.repeat(feeds["attention_mask"][..., None], 32, axis=2).astype(np.float32)}
    rows = sample_rows(site, [values], [feeds], 32).inputs([values])
    assert rows.all() and len(rows) == feeds["attention_mask"].sum()


def problem_of(rows):
    return Problem(rows, np.full(len(rows), 1 / len(rows), np.float32), centred=True)


def test_the_kept_weights_are_the_least_squares_answer():
    problem, weight = problem_of(correlated(500, 40)), Graph().random(8, 40)
    sparse = Solver(problem.gram).fit(weight, problem.pull(weight), Rule("block", 0.7), steps=40)
    best = np.zeros_like(sparse)
    for row, kept, pull in zip(best, sparse != 0, problem.pull(weight), strict=True):
        row[kept] = np.linalg.solve(problem.gram[np.ix_(kept, kept)], pull[kept])
    assert problem.errors(sparse - weight).sum() < 1.01 * problem.errors(best - weight).sum()


def test_rounding_makes_up_for_its_own_errors_and_keeps_the_zeros():
    problem, weight = problem_of(correlated(500, 150)), Graph().weight(150, 20, 0.3).T.astype(np.float32)
    steps = weight_steps(weight)
    ours = Solver(problem.gram).rounded(weight, steps, np.ones(150, np.float32), weight_levels(weight))
    nearest = np.rint(weight / steps[:, None]) * steps[:, None]
    np.testing.assert_allclose(weight_steps(ours), steps, rtol=1e-5)
    np.testing.assert_allclose(ours / steps[:, None], np.rint(ours / steps[:, None]), atol=1e-3)
    assert not ours[weight == 0].any()
    assert problem.errors(ours - weight).sum() < problem.errors(nearest - weight).sum() / 2


@pytest.mark.parametrize("outlier", [1, 200])
def test_outliers_are_moved_into_the_weights_only_when_there_are_some(outlier):
    g = Graph()
    rows, matrix = g.random(2000, 64), g.random(16, 64)
    rows[:, 5] *= outlier
    matrix[:, 5] /= outlier
    grid, (predicted,) = choose_grid(rows, 64, [matrix], [np.ones(16, np.float32)])
    assert (grid.smoothing is not None) == (outlier > 1)
    smoothing = grid.columns(64)
    levels = np.clip(np.rint(rows / smoothing / grid.step), -grid.zero, 255 - grid.zero)
    steps = weight_steps(matrix * smoothing)[:, None]
    ours = grid.step * levels @ (np.rint(matrix * smoothing / steps) * steps).T
    assert relative_error(ours, rows @ matrix.T) < 0.03
    assert predicted == pytest.approx(np.square(ours - rows @ matrix.T).sum(axis=1).mean(), rel=0.5)


def test_rows_that_matter_are_picked_more_often_and_the_weights_stay_fair(monkeypatch):
    monkeypatch.setattr("sparsec.tools.pruning.rows._ENOUGH_ROWS", 2000)
    site, feeds = network_of(perceptron()).sites[0], {"x": correlated(20_000, 32)}
    emphasis = np.where(np.arange(20_000) < 500, 39, 1).astype(np.float32)
    sample = sample_rows(site, [feeds], [feeds], 1, [emphasis])
    (picks,) = sample.picks
    assert len(picks) == pytest.approx(2000, rel=0.1) and np.count_nonzero(picks < 500) == 500
    assert sample.weights[picks < 500].sum() == pytest.approx(0.5, abs=0.03)
