"""Three models whose input is a scipy.sparse matrix: `python examples/sparse_inputs.py`.

Each is built here with random weights, so that the example needs no download. The input is never made dense.
"""

import zlib

import numpy as np
import onnx
import scipy.sparse
from onnx import helper, numpy_helper

import sparsec

RNG = np.random.default_rng(0)


def model_of(inputs: dict[str, list[int | str]], weights: dict[str, np.ndarray], *steps: str) -> onnx.ModelProto:
    """A step is "result Operator operand...", and the last result is the output."""
    nodes = [helper.make_node(kind, operands, [result]) for result, kind, *operands in map(str.split, steps)]
    ports = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape) for name, shape in inputs.items()]
    output = helper.make_tensor_value_info(nodes[-1].output[0], onnx.TensorProto.FLOAT, None)
    constants = [numpy_helper.from_array(values, name) for name, values in weights.items()]
    graph = helper.make_graph(nodes, "example", ports, [output], constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)


def random(*shape: int) -> np.ndarray:
    return RNG.standard_normal(shape, np.float32) / 4


def bag_of_words() -> tuple[onnx.ModelProto, dict]:
    """Hashed word counts, as COO. A word that occurs twice is two entries, which add up."""
    texts, buckets = ["the cat sat on the mat", "sparse inputs stay sparse"], 1 << 16
    places = [(row, zlib.crc32(word.encode()) % buckets) for row, text in enumerate(texts) for word in text.split()]
    counts = scipy.sparse.coo_array((np.ones(len(places)), np.transpose(places)), shape=(len(texts), buckets))
    steps = ("scores MatMul counts topics", "shares Softmax scores")
    return model_of({"counts": ["texts", buckets]}, {"topics": random(buckets, 4)}, *steps), {"counts": counts}


def recommender() -> tuple[onnx.ModelProto, dict]:
    """The items that each user has rated, as DOK, beside a dense profile."""
    items = 20_000
    ratings = scipy.sparse.dok_array((3, items), dtype=np.float32)
    ratings[0, 17], ratings[0, 19_004], ratings[1, 256] = 5, 3, 4  # the third user is new
    weights = {"items": random(items, 32), "traits": random(8, 32), "offers": random(32, 5)}
    steps = (
        "taste MatMul ratings items",
        "person MatMul profile traits",
        "both Add taste person",
        "hidden Relu both",
        "scores MatMul hidden offers",
    )
    model = model_of({"ratings": ["users", items], "profile": ["users", 8]}, weights, *steps)
    return model, {"ratings": ratings, "profile": random(3, 8)}


def graph_network(nodes: int = 2000) -> tuple[onnx.ModelProto, dict]:
    """Two graph convolutions on a ring: the adjacency, as CSR, times features that are computed in the model."""
    adjacency = scipy.sparse.diags_array([1 / 3] * 5, offsets=[1 - nodes, -1, 0, 1, nodes - 1], shape=(nodes, nodes))
    steps = (
        "messages MatMul features first",
        "gathered MatMul adjacency messages",
        "hidden Relu gathered",
        "replies MatMul hidden second",
        "classes MatMul adjacency replies",
    )
    inputs = {"adjacency": ["nodes", "nodes"], "features": ["nodes", 16]}
    model = model_of(inputs, {"first": random(16, 32), "second": random(32, 3)}, *steps)
    return model, {"adjacency": adjacency.tocsr(), "features": random(nodes, 16)}


EXAMPLES = (bag_of_words, recommender, graph_network)


def run(model: onnx.ModelProto, feed: dict) -> np.ndarray:
    sparse = [name for name, value in feed.items() if scipy.sparse.issparse(value)]
    return sparsec.compile(model, sparse_inputs=sparse).run(None, feed)[0]


if __name__ == "__main__":
    for example in EXAMPLES:
        result = run(*example())
        print(f"{example.__name__}: {result.shape}, starting with {result[0].round(2)}")
