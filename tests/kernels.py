"""Run one function of `schedules.tir` on numpy arrays."""

from collections.abc import Iterable

import numpy as np
import tvm
from tvm import relax, tirx

from sparsec import backend, hardware, ir, ops
from sparsec.backend.generator import CpuGenerator
from sparsec.runtime.module import Module
from sparsec.schedules import tir

GUARD_BYTES = 256
GUARD_VALUE = 0xFF  # a NaN in every float type, so that a value read out of bounds shows


class Runner:
    """Call it as C would: an array for each pointer and an int for each integer. The kernel writes into the arrays."""

    def __init__(self, module: Module, kernel: tirx.PrimFunc):
        self.module = module
        self._kernel = kernel

    def __call__(self, *arguments) -> None:
        feed, copies = self._prepare(arguments)
        self.module.run(None, feed)
        for array, padded in copies:
            inside = padded[GUARD_BYTES : GUARD_BYTES + array.nbytes]
            outside = np.concatenate([padded[:GUARD_BYTES], padded[GUARD_BYTES + array.nbytes :]])
            assert (outside == GUARD_VALUE).all(), "the kernel wrote out of bounds"
            if inside.tobytes() != array.tobytes():
                array[...] = inside.view(array.dtype).reshape(array.shape)

    def _prepare(self, arguments):
        words, copies = [], []
        for parameter, argument in zip(self._kernel.params, arguments, strict=True):
            if isinstance(parameter.ty, tvm.ir.PointerType):
                copies.append((argument, _between_guards(argument)))
                words.append(copies[-1][1].ctypes.data + GUARD_BYTES)
            else:
                words.append(int(argument))
        return {"words": np.array(words, np.int64)}, copies


def run_kernel(functions: tirx.PrimFunc | Iterable[tirx.PrimFunc], cpu=None, threads: int = 2) -> Runner:
    """Build the first function. The others are those that it invokes."""
    functions = [functions] if isinstance(functions, tirx.PrimFunc) else list(functions)
    kernel = functions[0]
    words = relax.Var("words", relax.TensorType([len(kernel.params)], "int64"))
    values = [tirx.Var(parameter.name, "int64") for parameter in kernel.params]
    builder = relax.BlockBuilder()
    with builder.function("main", [words]):
        builder.match_cast(builder.emit(relax.op.tensor_to_shape(words)), relax.ShapeType(values))
        unused = relax.TensorType([1], "int8")
        builder.emit_func_output(builder.emit(ir.call(ops.Kernel(tir.symbol_of(kernel)), values, unused)))
    module = builder.get()
    for function in functions:
        module[tir.symbol_of(function)] = function
    return Runner(backend.build(module, CpuGenerator(cpu or hardware.host_cpu()), threads=threads), kernel)


def _between_guards(array: np.ndarray) -> np.ndarray:
    size = array.nbytes + 2 * GUARD_BYTES
    memory = np.full(size + 64, GUARD_VALUE, np.uint8)
    padded = memory[-memory.ctypes.data % 64 :][:size]
    padded[GUARD_BYTES : GUARD_BYTES + array.nbytes] = np.frombuffer(array.tobytes(), np.uint8)
    return padded
