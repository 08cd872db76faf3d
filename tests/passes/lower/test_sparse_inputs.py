import tracemalloc

import numpy as np
import pytest
import scipy.sparse

import sparsec
from sparsec.errors import InputError, OptionError
from tests.graphs import Graph, onnxruntime_outputs

WIDTH = 300


def bag(sparsity=0.0, outputs=117):
    g = Graph()
    hidden = g.op("Relu", g.linear(g.input("x", ["batch", WIDTH]), WIDTH, outputs, sparsity))
    return g.model(g.linear(g.layer_norm(hidden, outputs), outputs, 5, 0.5))


def entries(rows, columns=WIDTH, density=0.05):
    return scipy.sparse.random_array((rows, columns), density=density, rng=rows, dtype=np.float32, format="csr")


def check(module, model, **feed):
    dense = {name: value.toarray() if scipy.sparse.issparse(value) else value for name, value in feed.items()}
    for got, right in zip(module.run(None, feed), onnxruntime_outputs(model, dense), strict=True):
        np.testing.assert_allclose(got, right, atol=1e-4)


@pytest.fixture(scope="module")
def compiled():
    return sparsec.compile(bag(), sparse_inputs=["x"]), bag()


@pytest.mark.parametrize("form", ["coo", "csr", "csc", "dok", "bsr", "lil"])
def test_every_form(compiled, form):
    matrix = entries(6)
    check(*compiled, x=matrix.tobsr((2, 3)) if form == "bsr" else matrix.asformat(form))
    check(*compiled, x=scipy.sparse.csr_matrix(matrix).asformat(form))


@pytest.mark.parametrize("matrix", [entries(1), entries(70), entries(3, density=0), entries(2, density=1)])
def test_any_number_of_rows_and_entries(compiled, matrix):
    check(*compiled, x=matrix)


def test_duplicates_add_up_and_order_does_not_matter(compiled):
    values, columns = np.array([1, 2, 3, 4], np.float32), [299, 7, 299, 0]
    unsorted = scipy.sparse.csr_array((values, columns, [0, 3, 4]), shape=(2, WIDTH))
    check(*compiled, x=unsorted)
    check(*compiled, x=scipy.sparse.coo_array((values, ([0, 1, 0, 1], columns)), shape=(2, WIDTH)))
    assert unsorted.indices.tolist() == columns


@pytest.mark.parametrize("column", [WIDTH, -1])
def test_an_index_out_of_range_is_an_error(compiled, column):
    matrix = entries(4)
    matrix.indices[5] = column
    with pytest.raises(InputError, match=f"'x'.*index {column} is out of range"):
        compiled[0].run(None, {"x": matrix})


def test_the_wrong_width_is_an_error(compiled):
    with pytest.raises(InputError, match="'x'"):
        compiled[0].run(None, {"x": entries(4, WIDTH + 1)})


def test_a_pruned_weight_is_stored_by_column():
    model = bag(0.97, 600)
    module = sparsec.compile(model, sparse_inputs=["x"], verify=False)
    assert module.layers[0].format == "csc"
    assert module.layers[0].fused == ("bias", "relu", "layer_norm")
    check(module, model, x=entries(9))


def test_a_graph_network_reads_its_adjacency_twice_and_never_makes_it_dense():
    g = Graph()
    adjacency, features = g.input("a", ["nodes", "nodes"]), g.input("h", ["nodes", 12])
    hidden = g.op("Relu", g.op("MatMul", adjacency, g.linear(features, 12, 19, 0)))
    model = g.model(g.linear(g.op("MatMul", adjacency, hidden), 19, 3, 0))
    module = sparsec.compile(model, sparse_inputs=["a"])
    check(module, model, a=entries(50, 50), h=g.random(50, 12))

    feed = {"a": scipy.sparse.eye_array(100_000, dtype=np.float32), "h": g.random(100_000, 12)}  # 40 GB if dense
    tracemalloc.start()
    (result,) = module.run(None, feed)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6
    small = {"a": np.eye(4, dtype=np.float32), "h": feed["h"][-4:]}
    np.testing.assert_allclose(result[-4:], onnxruntime_outputs(model, small)[0], atol=1e-4)


def test_sizes_that_the_file_does_not_tie_together_are_checked_at_run_time():
    g = Graph()
    model = g.model(g.op("MatMul", g.input("a", ["n", "k"]), g.input("h", ["m", "f"])))
    module = sparsec.compile(model, sparse_inputs=["a"], verify=False)
    check(module, model, a=entries(5, 40), h=g.random(40, 9))
    with pytest.raises(InputError):
        module.run(None, {"a": entries(5, 40), "h": g.random(39, 9)})


@pytest.mark.parametrize(
    ("name", "reader", "message"),
    [
        ("y", lambda g, x: x, "inputs are"),
        ("x", lambda g, x: g.op("Exp", x), "read by exp"),
        ("x", lambda g, x: g.op("Identity", x), "outputs"),
        ("x", lambda g, x: g.op("Add", g.linear(x, 8, 8), x), "left side"),
        ("x", lambda g, x: g.op("MatMul", x, x), "left side"),
    ],
)
def test_other_readers_are_refused(name, reader, message):
    g = Graph()
    x = g.input("x", [8, 8])
    with pytest.raises(OptionError, match=message):
        sparsec.compile(g.model(g.linear(x, 8, 4), reader(g, x)), sparse_inputs=[name])
