"""Replace operators one at a time, by other operators or by kernel calls."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import tvm
from tvm import relax, tirx
from tvm.ir.transform import Pass, PassContext, module_pass

from sparsec import ir, ops
from sparsec.schedules import tir
from sparsec.schedules.cpu.default.library import Library


class Emitter:
    """What a rule builds with."""

    def __init__(self, builder: relax.BlockBuilder) -> None:
        self.builder = builder
        self.functions: dict[str, tirx.PrimFunc] = {}

    def emit(self, value: relax.Expr) -> relax.Var:
        return self.builder.emit(value)

    def kernel(
        self,
        function: tirx.PrimFunc,
        arguments: Sequence[relax.Expr | int],
        result: relax.Type,
        layers: tuple[str, ...] = (),
    ) -> relax.Call:
        self.functions |= tir.with_callees(function)
        values = [tir.index(value) if _is_size(value) else value for value in arguments]
        return ir.call(ops.Kernel(tir.symbol_of(function), layers), values, result)

    def finish(self, main: relax.Function) -> tvm.IRModule:
        """A copy of the builder's module with this main function, and the kernels that it now calls."""
        result = self.builder.get().clone()
        result["main"] = main
        present = {variable.name_hint for variable in result.get_global_vars()}
        for symbol in sorted(self.functions.keys() - present):
            result[symbol] = self.functions[symbol]
        return result


class Site(Emitter):
    """The place of the operator that a rule is asked about."""

    kernels: Library
    node: str  # its name in the user's file


Rule: TypeAlias = Callable[[Site, relax.Call], relax.Expr | None]  # None leaves the operator as it is


def rewrite_operators(name: str, rules: Mapping[str, Rule], kernels: Library) -> Pass:
    def run(module: tvm.IRModule, _: PassContext) -> tvm.IRModule:
        rewriter = _Rewriter(module, rules, kernels)
        return rewriter.site.finish(rewriter.visit_expr(module["main"]))

    return module_pass(run, opt_level=0, name=name)


@relax.expr_functor.mutator
class _Rewriter(relax.PyExprMutator):
    def __init__(self, module: tvm.IRModule, rules: Mapping[str, Rule], kernels: Library) -> None:
        super().__init__(module)
        self.rules = rules
        self.site = Site(self.builder_)
        self.site.kernels = kernels

    def visit_var_binding_(self, binding: relax.VarBinding) -> None:
        value = self.visit_expr(binding.value)
        if rule := self.rules.get(ir.operator_name(value) or ""):
            self.site.node = binding.var.name
            replacement = rule(self.site, value)
            value = value if replacement is None else replacement
        rebind(self, binding.var, value)


def rebind(mutator: relax.PyExprMutator, variable: relax.Var, value: relax.Expr) -> None:
    """Bind the variable to another value of the same meaning, keeping its name and its type."""
    mutator.builder_.emit_normalized(relax.VarBinding(variable, mutator.builder_.normalize(value)))


def _is_size(value: relax.Expr | int) -> bool:
    return isinstance(value, int) or tvm.ir.is_prim_expr(value)
