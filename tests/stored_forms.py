"""Pieces for tests that need to spell out how a file stores things."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

W = np.float32([[1, 0, 2, 0], [0, 3, 0, 4]])


def value(name, shape=None, element=TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, element, shape)


def model_of(nodes, initializers=(), sparse=(), shape=(1, 2), opset=20):
    """From the input "x" to the output "y"."""
    graph = helper.make_graph(nodes, "g", [value("x", shape)], [value("y")], initializers, sparse_initializer=sparse)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


def sparse_tensor(array, indices="flat", name="w"):
    where = np.flatnonzero(array) if indices == "flat" else np.argwhere(array)
    values = numpy_helper.from_array(array[array != 0], name)
    return helper.make_sparse_tensor(values, numpy_helper.from_array(where), array.shape)
