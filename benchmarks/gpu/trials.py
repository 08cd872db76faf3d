"""A module that runs any one schedule of a format. The weight is among its inputs, so it holds only code."""

from collections.abc import Sequence

import numpy as np
from tvm import relax, tirx

from sparsec import backend, ir, ops
from sparsec.backend.cuda import CudaGenerator
from sparsec.epilogues import Step
from sparsec.hardware import Gpu
from sparsec.runtime.module import Module
from sparsec.schedules import tir
from sparsec.schedules.cuda.layer import Product, layer_function
from sparsec.schedules.cuda.schedule import Schedule
from sparsec.sparsity.matrix import Matrix


def trial_function(schedule: Schedule, outputs: int, inputs: int, epilogue: tuple[Step, ...] = ()) -> tirx.PrimFunc:
    dtype = str(schedule.format.dtype)
    return layer_function(Product(outputs, inputs, epilogue, (dtype,), dtype), ((schedule, 0),), _arrays(schedule))


def build_trial(
    schedules: Sequence[Schedule], outputs: int, inputs: int, gpu: Gpu, epilogue: tuple[Step, ...] = ()
) -> Module:
    """`Packed.feed` in device/cases.py makes its inputs. All outputs but the chosen one are empty, and cost nothing."""
    tokens, chosen, extent = (tirx.Var(name, "int64") for name in ("tokens", "chosen", "extent"))
    dtype = str(schedules[0].format.dtype)
    x = relax.Var("x", relax.TensorType([tokens, inputs], dtype))
    arrays = [
        relax.Var(name, relax.TensorType([tirx.Var(name, "int64")], str(array.dtype)))
        for name, array in _arrays(schedules[0]).items()
    ]
    functions = [trial_function(schedule, outputs, inputs, epilogue) for schedule in schedules]
    constants = [ir.constant(values) for step in epilogue for values in step.constants]
    builder = relax.BlockBuilder()
    with builder.function("main", [x, *arrays, relax.Var("sizes", relax.TensorType([chosen, extent, 0], "uint8"))]):
        results = []
        for number, function in enumerate(functions):
            rows = tirx.Select(tirx.EQ(chosen, tir.index(number)), tokens, tir.index(0))
            result = relax.TensorType([rows, outputs], dtype)
            arguments = [x, *constants, *arrays, extent, tokens]
            results.append(builder.emit(ir.call(ops.Kernel(tir.symbol_of(function)), arguments, result)))
        builder.emit_func_output(relax.Tuple(results))
    module = builder.get()
    for function in functions:
        module[tir.symbol_of(function)] = function
    return backend.build(module, CudaGenerator(gpu))


def _arrays(schedule: Schedule) -> dict[str, np.ndarray]:
    """Their names and types are the same for all weights of up to 65,535 inputs."""
    return schedule.format.pack(Matrix(np.ones((1, 1), np.float32)))
