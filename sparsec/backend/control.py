"""Branches and loops in the host function. ops/loops.py tells how a loop is written in Relax."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tvm import relax, tirx

from sparsec import ir
from sparsec.backend.code import Code, Statement, extern
from sparsec.backend.sizes import Sizes
from sparsec.backend.tensors import Tensor, Tensors, leaves
from sparsec.ir import Size
from sparsec.ops.loops import Loop, LoopEnd, LoopSteps, LoopValue
from sparsec.schedules.tir import Expr, index


@dataclass(frozen=True)
class _Loop:
    count: Size
    steps: Expr  # the cell that counts them
    values: list[Tensor]
    conditional: bool = False


class Control:
    def __init__(self, code: Code, sizes: Sizes, tensors: Tensors, evaluate: Callable[[relax.Expr], Any]) -> None:
        self._code = code
        self._sizes = sizes
        self._tensors = tensors
        self._evaluate = evaluate

    def choose(self, choice: relax.If) -> Any:
        """Each branch copies what it gives into memory that both share."""
        condition = self._evaluate(choice.cond)
        if isinstance(condition, _Loop):
            return self._repeat(condition, choice.true_branch)
        flag = self._tensors.read(condition, 0) if isinstance(condition, Tensor) else index(condition)
        merged = None
        branches: list[list[Statement]] = []
        for branch in (choice.true_branch, choice.false_branch):
            with self._code.block() as statements, self._sizes.branch():
                given = self._evaluate(branch)
                merged = self._tensors.like(given) if merged is None else merged
                for source, target in zip(leaves(given), leaves(merged), strict=True):
                    self._tensors.copy(source, target)
                self._tensors.step += 1
            branches.append(statements)
        self._code.either(tirx.NE(flag, index(0)), *branches)
        return merged

    def loop_part(self, spec: object, arguments: list[Any]) -> Any:
        if isinstance(spec, Loop):
            return _Loop(arguments[0], self._code.new_cell(), arguments[1:], spec.conditional)
        if isinstance(spec, LoopValue):
            return arguments[0].values[spec.index]
        return (arguments[0].steps,) if isinstance(spec, LoopSteps) else arguments

    def _repeat(self, loop: _Loop, body: relax.SeqExpr) -> _Loop:
        """The carried tensors have memory of their own, and each step ends by copying into it."""
        code, tensors = self._code, self._tensors
        loop.values[:] = carried = [tensors.duplicate(tensor) for tensor in loop.values]
        code.add(code.store(loop.steps, 0))
        with tensors.repeated() as stacks:
            with code.block() as statements, self._sizes.branch():
                results = self._evaluate(body)
            rows = results[len(carried) :]
            for row, written in zip(rows, _ending(body)[len(carried) :], strict=True):
                stacks.append(tensors.allocate((loop.count, *self._evaluate(written.ty.shape)), row.item_bytes))
            with code.block() as ending, self._sizes.branch():
                for row, stack in zip(rows, stacks, strict=True):
                    size = index(tensors.bytes_of(row))
                    code.call("sparsec_copy", tensors.use(stack) + loop.steps * size, tensors.use(row), size)
                self._carry(results[: len(carried)], carried)
                code.add(code.store(loop.steps, loop.steps + 1))
            # A read gives 0 once the call has failed, which ends the loop too.
            going = (
                extern("sparsec_read", tensors.use(carried[0]), 1) if loop.conditional else extern("sparsec_running")
            )
            code.repeat(tirx.And(loop.steps < index(loop.count), tirx.NE(going, index(0))), statements + ending)
        return _Loop(loop.count, loop.steps, [*map(tensors.duplicate, carried), *stacks])

    def _carry(self, results: list[Tensor], carried: list[Tensor]) -> None:
        """A result that is itself a carried tensor is set aside first, or an earlier copy could overwrite it."""
        held = [tensor.storage for tensor in carried]
        sources = [self._tensors.duplicate(result) if result.storage in held else result for result in results]
        for source, target in zip(sources, carried, strict=True):
            self._tensors.copy(source, target)


def _ending(body: relax.SeqExpr) -> list[relax.Expr]:
    values = (binding.value for block in body.blocks for binding in block.bindings)
    return ir.arguments_of(next(value for value in values if ir.spec_of(value, LoopEnd)))
