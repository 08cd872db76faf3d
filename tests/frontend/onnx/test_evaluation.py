import pytest

import sparsec
from tests.graphs import Graph, assert_matches_onnxruntime


def test_any_operator_on_constants_is_folded_into_the_weight():
    g = Graph()
    table = g.op("Softmax", g.op("Gelu", g.layer_norm(g.random(16, 24), 24)))
    weight = g.op("Mul", g.op("TopK", table, [20], outputs=2)[0], g.weight(16, 20, 0.8))
    y = g.op("MatMul", g.input("x", [3, 16]), weight, name="product")
    feeds = {"x": g.random(3, 16)}
    module = assert_matches_onnxruntime(g.model(y), feeds)
    assert [(layer.name, layer.sparsity > 0.7) for layer in module.layers] == [("product", True)]


@pytest.mark.parametrize(
    ("kind", "inputs"),
    [
        ("Range", (0.0, 1e11, 1.0)),
        ("Range", (0, 10**11, 1)),
        ("Expand", ("x", [10**6, 10**5])),
        ("Expand", (1.0, [2**29, 2**29])),
        ("ConstantOfShape", ([10**5, 10**5],)),
        ("Tile", ("x", [2**31])),
        ("Pad", ("x", [0, 10**12])),
        ("Resize", ("x", "", "", [10**11])),
    ],
)
def test_a_huge_tensor_is_refused_by_its_node(kind, inputs):
    g = Graph()
    x = g.input("x", [1])
    total = g.op("ReduceSum", g.op("Cast", g.op(kind, *inputs, name="huge"), to=1))
    with pytest.raises(sparsec.UnsupportedError, match=rf"'huge' \({kind}\) would make a tensor .* limit .* 4 GiB"):
        sparsec.compile(g.model(g.op("Add", x, total)))
