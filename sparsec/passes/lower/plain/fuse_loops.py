"""Fuse chains of legalised operators, and give each chain the default schedule."""

from collections import defaultdict
from collections.abc import Sequence
from math import prod

import tvm
from tvm import relax, tirx

from sparsec import ir
from sparsec.passes.graph import module_pass
from sparsec.passes.lower.plain.rewriter import Emitter, rebind
from sparsec.schedules.cpu.default import formula
from sparsec.schedules.cpu.default.formula import Block, Tensor
from sparsec.schedules.cpu.default.library import Library

_LONGEST_CHAIN = 24  # bounds the size of a kernel, and the recursion that generates it


@module_pass
def fuse_loops(module: tvm.IRModule, kernels: Library) -> tvm.IRModule:
    fuser = _Fuser(module, kernels)
    return fuser.emitter.finish(fuser.visit_expr(module["main"]))


@relax.expr_functor.mutator
class _Fuser(relax.PyExprMutator):
    def __init__(self, module: tvm.IRModule, kernels: Library) -> None:
        super().__init__(module)
        self.module = module
        self.kernels = kernels
        self.emitter = Emitter(self.builder_)
        self.blocks = {
            name: formula.read_blocks(function)
            for name, function in module.functions_items()
            if isinstance(function, tirx.PrimFunc)
        }
        self.readers: dict[relax.Var, list[relax.BindingBlock | None]] = defaultdict(list)
        self.homes: dict[relax.Var, relax.BindingBlock] = {}
        self.tensors: dict[relax.Var, Tensor] = {}
        self._find_readers(module["main"].body)

    def visit_var_binding_(self, binding: relax.VarBinding) -> None:
        call, variable = binding.value, binding.var
        if not (blocks := self._blocks_of(call)):
            rebind(self, variable, self.visit_expr(call))
            return
        several = isinstance(call.ty, relax.TupleType)
        results = [_unknown(kind) for kind in (call.ty.fields if several else [call.ty])]
        arguments = [self._tensor(argument) for argument in call.args[1].fields]
        formula.instantiate(self.module[call.args[0]], blocks, arguments, results)
        if several:
            rebind(self, variable, relax.Tuple([self._store(result) for result in results]))
            return
        self.tensors[variable] = result = results[0]
        readers = self.readers[variable]
        if len(readers) == 1 and self.homes[variable].same_as(readers[0]):
            self._store_costly_operands(result)
        else:
            rebind(self, variable, self._kernel(result))
            result.stored = variable

    def _blocks_of(self, value: relax.Expr) -> Sequence[Block] | None:
        return self.blocks.get(value.args[0]) if ir.operator_name(value) == "call_tir" else None

    def _find_readers(self, body: relax.Expr) -> None:
        """A reader that could evaluate its operand in place is listed by its block, any other as None."""
        for block in body.blocks if isinstance(body, relax.SeqExpr) else ():
            for binding in block.bindings:
                value = binding.value
                self.homes[binding.var] = block
                fuses = isinstance(binding, relax.VarBinding) and self._blocks_of(value)
                for operand in relax.analysis.free_vars(value):
                    self.readers[operand].append(block if fuses else None)
                if isinstance(value, relax.If):
                    self._find_readers(value.true_branch)
                    self._find_readers(value.false_branch)
        for operand in relax.analysis.free_vars(body.body if isinstance(body, relax.SeqExpr) else body):
            self.readers[operand].append(None)

    def _tensor(self, argument: relax.Expr) -> Tensor | tirx.Expr:
        if not isinstance(argument.ty, relax.TensorType):
            return argument
        if not isinstance(argument, relax.Var):
            return formula.in_memory(argument)
        return self.tensors.setdefault(argument, formula.in_memory(argument))

    def _store(self, tensor: Tensor) -> relax.Expr:
        if tensor.stored is None:
            tensor.stored = self.emitter.emit(self._kernel(tensor))
        return tensor.stored

    def _kernel(self, tensor: Tensor) -> relax.Expr:
        self._store_costly_operands(tensor)
        scheduled = self.kernels.loops(tensor)
        return self.emitter.kernel(
            scheduled.function, scheduled.arguments, relax.TensorType(tensor.shape, tensor.dtype)
        )

    def _store_costly_operands(self, reader: Tensor) -> None:
        for operand in reader.operands:
            if operand.stored is None:
                self._store_costly_operands(operand)
                if not _worth_inlining(operand, reader):
                    self._store(operand)


def _unknown(kind: relax.TensorType) -> Tensor:
    return Tensor([int(size) if isinstance(size, tirx.IntImm) else size for size in kind.shape.values], str(kind.dtype))


def _worth_inlining(operand: Tensor, reader: Tensor) -> bool:
    assert operand.block and reader.block
    formulas = [tensor.block for tensor in operand.cone() if tensor.stored is None and tensor.block]
    if operand.block.reduced or reader.block.reduced or len(formulas) >= _LONGEST_CHAIN:
        return False
    if reader.block.loads > len(reader.block.reads) + 1:
        return False
    if not any(block.divides_or_calls for block in formulas):
        return True
    return bool(tvm.sym.Analyzer().can_prove(tirx.const(0, "int64") + prod(reader.shape) <= prod(operand.shape)))
