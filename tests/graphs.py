"""Small ONNX models for tests, and the comparison with onnxruntime."""

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

import sparsec


class Graph:
    """`g.op("Add", x, array)` adds a node and returns its output's name. Arrays become initializers."""

    def __init__(self, seed=0, opset=20):
        self.rng = np.random.default_rng(seed)
        self.opset = opset
        self.nodes, self.inputs, self.initializers = [], [], []

    def input(self, name, shape, dtype="float32"):
        self.inputs.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape))
        return name

    def constant(self, value):
        """Python floats become fp32, and Python integers int64."""
        array = np.asarray(value)
        if array.dtype == np.float64 and not isinstance(value, np.ndarray):
            array = array.astype(np.float32)
        self.initializers.append(numpy_helper.from_array(array, f"c{len(self.initializers)}"))
        return self.initializers[-1].name

    def op(self, kind, *inputs, name=None, outputs=1, domain="", **attributes):
        number = len(self.nodes)
        sources = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        results = [f"t{number}_{position}" for position in range(outputs)]
        self.nodes.append(
            helper.make_node(kind, sources, results, name or f"{kind}{number}", None, domain, **attributes)
        )
        return results[0] if outputs == 1 else results

    def random(self, *shape, scale=1.0):
        return (self.rng.standard_normal(shape) * scale).astype(np.float32)

    def weight(self, inputs, outputs, sparsity=0.9, block=(1, 1)):
        """[inputs, outputs], as MatMul takes it. The block is (outputs, inputs)."""
        kept = self.rng.random((-(-inputs // block[1]), -(-outputs // block[0]))) >= sparsity
        mask = np.kron(kept, np.ones(block[::-1], bool))[:inputs, :outputs]
        return self.random(inputs, outputs, scale=max(inputs * (1 - sparsity), 1) ** -0.5) * mask

    def linear(self, x, inputs, outputs, sparsity=0.9, block=(1, 1), name=None, bias=True):
        y = self.op("MatMul", x, self.weight(inputs, outputs, sparsity, block), name=name)
        return self.op("Add", y, self.random(outputs, scale=0.3)) if bias else y

    def layer_norm(self, x, features):
        return self.op("LayerNormalization", x, 1 + self.random(features, scale=0.2), self.random(features))

    def model(self, *outputs):
        """The outputs are fp32, unless given as (name, dtype)."""
        pairs = [(output, "float32") if isinstance(output, str) else output for output in outputs]
        ports = [helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(np.dtype(t)), None) for n, t in pairs]
        graph = helper.make_graph(self.nodes, "test", self.inputs, ports, self.initializers)
        domains = {node.domain: 1 for node in self.nodes} | {"": self.opset}
        opsets = [helper.make_opsetid(domain, version) for domain, version in domains.items()]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def onnxruntime_outputs(model, feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def assert_matches_onnxruntime(model, *feeds, tolerance=2e-5, **options):
    """Compile once, compare on each set of inputs relative to the largest value, and return the module."""
    assert feeds
    module = sparsec.compile(model, **{"verify": False, **options})
    for inputs in feeds:
        for got, right in zip(module.run(None, inputs), onnxruntime_outputs(model, inputs), strict=True):
            assert (got.shape, got.dtype) == (right.shape, right.dtype)
            if right.dtype.kind == "f":
                largest = np.abs(right[np.isfinite(right)]).max(initial=1e-3)
                np.testing.assert_allclose(got, right, rtol=0, atol=tolerance * largest)
            else:
                np.testing.assert_array_equal(got, right)
    return module
