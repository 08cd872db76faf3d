import numpy as np
import onnxruntime
import pytest

import sparsec
from tests.graphs import Graph, assert_matches_onnxruntime

MS = {"domain": "com.microsoft"}


def test_a_fused_feed_forward_block_fuses_as_the_plain_one_does():
    g = Graph()
    x = g.input("x", ["batch", "tokens", 32])
    up = g.op("BiasGelu", g.op("FusedMatMul", x, g.weight(48, 32), transB=1, alpha=0.5, **MS), g.random(48), **MS)
    down = g.op("MatMul", up, g.weight(48, 32))
    y = g.op("SkipLayerNormalization", down, x, *g.random(3, 32), epsilon=1e-5, **MS)
    module = assert_matches_onnxruntime(g.model(y), {"x": g.random(2, 7, 32)})
    assert [layer.fused for layer in module.layers] == [("bias", "gelu"), ("bias", "residual", "layer_norm")]


def test_activations_norms_and_products():
    g = Graph()
    x, other = g.input("x", [2, 3, 8]), g.input("other", [3, 2, 8])
    outputs = [
        g.op("FastGelu", x, g.random(8), **MS),
        g.op("Gelu", x, **MS),
        g.op("QuickGelu", x, **MS),
        g.op("SimplifiedLayerNormalization", x, g.random(8)),
        g.op("FusedMatMul", x, other, transB=1, transBatchB=1, alpha=3.0, **MS),
        g.op("FusedMatMul", x, x, transA=1, **MS),
    ]
    results = g.op("SkipSimplifiedLayerNormalization", x, outputs[0], *g.random(2, 8), outputs=4, **MS)
    g.nodes[-1].output[1:3] = ["", ""]
    feeds = {"x": g.random(2, 3, 8), "other": g.random(3, 2, 8)}
    assert_matches_onnxruntime(g.model(*outputs, results[0], results[3]), feeds)


def test_layers_with_an_activation():
    g = Graph()
    image, rows = g.input("image", [1, 4, 6, 6]), g.input("rows", [3, 16])
    kernel = g.random(4, 4, 3, 3)
    outputs = [
        g.op("FusedConv", image, kernel, g.random(4), image, pads=[1] * 4, activation="Relu", **MS),
        g.op("FusedConv", image, kernel, activation="Clip", activation_params=[0.0, 6.0], **MS),
        g.op("FusedConv", image, kernel, activation="HardSigmoid", activation_params=[0.1, 0.4], **MS),
        g.op("FusedGemm", rows, g.weight(16, 8, 0.5), g.random(8), activation="LeakyRelu", activation_alpha=0.2, **MS),
    ]
    assert_matches_onnxruntime(g.model(*outputs), {"image": g.random(1, 4, 6, 6), "rows": g.random(3, 16)})


def test_embeddings_with_a_mask():
    g = Graph()
    ids, kinds, mask = (g.input(name, ["batch", "tokens"], "int32") for name in ("ids", "kinds", "mask"))
    tables = g.random(20, 8), g.random(6, 8), g.random(2, 8)
    y, lengths, total = g.op("EmbedLayerNormalization", ids, kinds, *tables, *g.random(2, 8), mask, outputs=3, **MS)
    feeds = {"ids": np.int32([[3, 19, 0], [5, 5, 7]]), "kinds": np.int32([[0, 1, 1], [0, 0, 1]])}
    feeds["mask"] = np.int32([[1, 1, 1], [1, 1, 0]])
    module = assert_matches_onnxruntime(g.model(y, (lengths, "int32"), total), feeds)
    with pytest.raises(sparsec.SparsecError, match="out of range"):
        module.run(None, dict.fromkeys(feeds, np.ones((1, 7), np.int32)))


def test_a_file_with_one_processors_layout_is_refused_with_the_way_out():
    g = Graph()
    y = g.op("ReorderInput", g.input("x", [1, 8, 4, 4]), domain="com.microsoft.nchwc")
    with pytest.raises(sparsec.SparsecError, match="ORT_ENABLE_EXTENDED"):
        sparsec.compile(g.model(y))


def test_what_onnxruntimes_optimiser_saves(tmp_path):
    g = Graph()
    image = g.op("Relu", g.op("Conv", g.input("x", ["batch", 3, 6, 6]), g.random(4, 3, 3, 3), g.random(4)))
    y = g.op("Tanh", g.linear(g.op("Flatten", image), 64, 16))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "saved.onnx")
    onnxruntime.InferenceSession(g.model(y).SerializeToString(), options)
    assert b"FusedConv" in (tmp_path / "saved.onnx").read_bytes()
    assert sparsec.compile(tmp_path / "saved.onnx").layers[1].sparsity > 0.8
