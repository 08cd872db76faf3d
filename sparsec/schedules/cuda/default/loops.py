"""The default schedule: a thread for each element of a formula, and neighbouring threads for neighbouring elements."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from math import prod
from typing import cast

from sparsec.schedules import tir
from sparsec.schedules.cpu.default import loops
from sparsec.schedules.cpu.default.evaluate import Evaluator, encode, storage_type
from sparsec.schedules.cpu.default.formula import Tensor
from sparsec.schedules.cpu.default.work import unravel
from sparsec.schedules.cuda import device
from sparsec.schedules.tir import Expr, Index


def schedule(result: Tensor) -> loops.Loops:
    return loops.schedule(result, _emit)


@dataclass(frozen=True)
class _RunningValue:
    """Stands for the result's memory while its element is reduced in a register."""

    register: device.Array

    def __getitem__(self, _: Index) -> Expr:
        return self.register[0]


def _emit(evaluator: Evaluator, result: Tensor, runs: Sequence[Sequence[int]]) -> None:
    block, target = result.block, evaluator.pointers[result]
    assert block
    extents = [tir.let(prod(evaluator.size(result.shape[axis]) for axis in run)) for run in runs]
    with device.each(prod(extents)) as element:
        placed = dict(zip((run[-1] for run in runs), unravel(element, extents), strict=True))
        variables = evaluator.variables(result, [placed.get(axis, 0) for axis in range(len(result.shape))])
        value = device.registers(1, storage_type(result.dtype))
        evaluator.pointers[result] = cast(tir.Pointer, _RunningValue(value))
        if block.initial is not None:
            value[0] = encode(evaluator.branch().value(loops.unbounded(block.initial), result, variables), result.dtype)
        with ExitStack() as nest:
            for axis in block.reduced:
                start, extent = (
                    tir.index(evaluator.value(end, result, variables)) for end in (axis.dom.min, axis.dom.extent)
                )
                variables[axis.var] = start + nest.enter_context(tir.loop(extent))
            value[0] = encode(evaluator.branch().value(block.value, result, variables), result.dtype)
        target[element] = value[0]
