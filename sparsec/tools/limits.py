"""What this machine can do at best: the rate of a dense product in onnxruntime, and that of reading memory."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from sparsec.tools.timing import onnxruntime_session, time_interleaved

_SIDE = 768  # of a product that arithmetic limits
_STREAMED_BYTES = 1 << 28  # more than the caches hold
_SECONDS = 0.2


@dataclass(frozen=True)
class Limits:
    flops_per_second: float
    bytes_per_second: float

    def least_seconds(self, flops: float, moved_bytes: float) -> float:
        return max(flops / self.flops_per_second, moved_bytes / self.bytes_per_second)


def measure_limits(threads: int) -> Limits:
    square = np.ones((_SIDE, _SIDE), np.float32)
    graph = helper.make_graph(
        [helper.make_node("MatMul", ["x", "w"], ["y"])],
        "product",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, square.shape)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(square, "w")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7)
    session = onnxruntime_session(model, threads)
    parts = np.array_split(np.ones(_STREAMED_BYTES // 4, np.int32), threads)
    with ThreadPoolExecutor(threads) as pool:
        calls = {"product": lambda: session.run(None, {"x": square}), "read": lambda: list(pool.map(np.max, parts))}
        timings = time_interleaved(calls, _SECONDS, min_rounds=3)
    return Limits(2 * _SIDE**3 / timings["product"].fastest, _STREAMED_BYTES / timings["read"].fastest)
