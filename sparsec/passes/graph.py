"""An editable view of a Relax block, with producers and users, for passes that match several operators at once."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, Concatenate, ParamSpec, TypeAlias

import tvm
from tvm import relax, tirx

from sparsec.ir import Spec, call, operator_name, spec_of
from sparsec.schedules.tir import symbol_of, with_callees

Var: TypeAlias = relax.Var
Given = ParamSpec("Given")


class Graph:
    """Iterating gives the variables that were bound when it began, in order."""

    def __init__(self, block: relax.BindingBlock, read_outside: set[Var], functions: dict[str, tirx.PrimFunc]) -> None:
        self._dataflow = isinstance(block, relax.DataflowBlock)
        self._read_outside, self._functions = read_outside, functions
        self._builder = relax.BlockBuilder()
        self._order = [binding.var for binding in block.bindings]
        self._casts = {binding.var: binding for binding in block.bindings if isinstance(binding, relax.MatchCast)}
        self._before: dict[Var, list[Var]] = defaultdict(list)
        self._values: dict[Var, relax.Expr] = {}
        self._reads: dict[Var, list[Var]] = {}
        self._users: dict[Var, dict[Var, None]] = defaultdict(dict)  # ordered sets
        for binding in block.bindings:
            self._bind(binding.var, binding.value)

    def __iter__(self) -> Iterator[Var]:
        return (var for var in list(self._in_order(self._order)) if var in self._values)

    def each(self, kind: type[Spec]) -> Iterator[tuple[Var, Spec]]:
        """Our own operators of one kind."""
        return ((var, spec) for var in self if (spec := self.spec(var, kind)))

    def inputs(self) -> list[Var]:
        """What the block reads but does not bind."""
        return [var for var, users in self._users.items() if users and var not in self._values]

    def position(self, var: Var) -> int:
        """Among the bindings that the block began with."""
        return next(at for at, bound in enumerate(self._order) if bound.same_as(var))

    def value(self, expr: relax.Expr) -> relax.Expr | None:
        """What a variable of this block is bound to."""
        return None if not isinstance(expr, relax.Var) or expr in self._casts else self._values.get(expr)

    def operator(self, expr: relax.Expr) -> str | None:
        return operator_name(self.value(expr))

    def arguments(self, var: relax.Expr) -> list[relax.Expr]:
        """Of the call that a variable is bound to; for one of our operators, those given to `ir.call`."""
        return list(self._values[var].args)[self.operator(var) == "call_pure_packed" :]

    def attributes(self, var: relax.Expr) -> tvm.ir.Attrs:
        return self._values[var].attrs

    def spec(self, expr: relax.Expr, kind: type[Spec]) -> Spec | None:
        return spec_of(self.value(expr), kind)

    def users(self, var: relax.Expr) -> list[Var]:
        return list(self._users.get(var, ()))

    def is_read_only_by(self, var: relax.Expr, readers: Iterable[Var]) -> bool:
        return var not in self._read_outside and set(self.users(var)) <= set(readers)

    def only_user(self, var: relax.Expr) -> Var | None:
        users = self.users(var)
        return users[0] if len(users) == 1 and var not in self._read_outside else None

    def emit(self, value: relax.Expr, before: Var, name: str = "value") -> Var:
        value = self._builder.normalize(value)
        var = (relax.DataflowVar if self._dataflow else Var)(name, value.ty)
        self._before[before].append(var)
        self._bind(var, value)
        return var

    def measure(self, count: relax.Expr, before: Var) -> tirx.Var:
        """A symbolic size with the value that an int64 tensor of one element has at run time."""
        return self.measure_each(count, before)[0]

    def measure_each(self, counts: relax.Expr, before: Var) -> list[tirx.Var]:
        """The same for each element of a vector."""
        sizes = [tirx.Var("count", "int64") for _ in range(int(counts.ty.shape.values[0]))]
        shape = self.emit(relax.op.tensor_to_shape(counts), before)
        self._before[before].append(
            var := (relax.DataflowVar if self._dataflow else Var)("sizes", relax.ShapeType(sizes))
        )
        self._casts[var] = relax.MatchCast(var, shape, var.ty)
        self._bind(var, shape)
        return sizes

    def replace(self, var: Var, value: relax.Expr) -> None:
        """Bind it to another value of the same type, and drop whatever only the old value needed."""
        old = self._unbind(var)
        self._bind(var, self._builder.normalize(value))
        while old:
            source = old.pop()
            if source in self._values and source not in self._casts and self.is_read_only_by(source, ()):
                old += self._unbind(source)

    def respecify(self, var: Var, spec: object, arguments: Sequence[relax.Expr] | None = None) -> None:
        """Bind it to one of our own operators, by default of the arguments that it has."""
        self.replace(var, call(spec, self.arguments(var) if arguments is None else arguments, var.ty))

    def postpone(self, variables: Collection[Var]) -> None:
        """Bind these after all the others, none of which may need them."""
        self._order = sorted(self, key=lambda var: var in variables)
        self._before.clear()

    def add_kernel(self, function: tirx.PrimFunc) -> str:
        """Put it in the module with all that it invokes, and return its symbol."""
        self._functions.update(with_callees(function))
        return symbol_of(function)

    def block(self) -> relax.BindingBlock:
        bindings = [self._casts.get(var) or relax.VarBinding(var, self._values[var]) for var in self]
        return (relax.DataflowBlock if self._dataflow else relax.BindingBlock)(bindings)

    def _in_order(self, variables: list[Var]) -> Iterator[Var]:
        for var in variables:
            yield from self._in_order(self._before.get(var, []))
            yield var

    def _bind(self, var: Var, value: relax.Expr) -> None:
        self._values[var], self._reads[var] = value, list(relax.analysis.free_vars(value))
        for source in self._reads[var]:
            self._users[source][var] = None

    def _unbind(self, var: Var) -> list[Var]:
        del self._values[var]
        for source in self._reads[var]:
            del self._users[source][var]
        return self._reads.pop(var)


def graph_pass(name: str, rewrite: Callable[[Graph], None]) -> tvm.transform.Pass:
    """A module pass that calls `rewrite` on every block of `main`, the branches of an If included."""

    def transform(module: tvm.IRModule, _context: tvm.transform.PassContext) -> tvm.IRModule:
        main = module["main"]
        functions: dict[str, tirx.PrimFunc] = {}
        body = _rewrite_scope(main.body, rewrite, functions)
        result = module.clone()
        result["main"] = relax.Function(main.params, body, main.ret_ty, main.is_pure, main.attrs)
        for symbol, function in functions.items():
            result[symbol] = function
        return relax.transform.Normalize()(result)

    return tvm.transform.module_pass(transform, opt_level=0, name=name)


def block_pass(rewrite: Callable[Concatenate[Graph, Given], None]) -> Callable[Given, tvm.transform.Pass]:
    """Make a `graph_pass` of `rewrite(graph, *arguments)`, once it is called with the arguments."""
    return lambda *given, **named: graph_pass(_title(rewrite), lambda graph: rewrite(graph, *given, **named))


def module_pass(
    transform: Callable[Concatenate[tvm.IRModule, Given], tvm.IRModule],
) -> Callable[Given, tvm.transform.Pass]:
    """The same for a function of the whole module."""
    return lambda *given, **named: tvm.transform.module_pass(
        lambda module, _context: transform(module, *given, **named), opt_level=0, name=_title(transform)
    )


def _title(function: Callable[..., Any]) -> str:
    return function.__name__.title().replace("_", "")


def graphs_of(module: tvm.IRModule) -> list[Graph]:
    """Every block of `main`, to be read."""
    graphs: list[Graph] = []
    _rewrite_scope(module["main"].body, graphs.append, {})
    return graphs


def values_of(scope: relax.SeqExpr) -> Iterator[relax.Expr]:
    """Everything that is bound in a function's body, at any depth."""
    for block in scope.blocks:
        for binding in block.bindings:
            yield binding.value
            if isinstance(binding.value, relax.If):
                yield from values_of(binding.value.true_branch)
                yield from values_of(binding.value.false_branch)


def specs_of(module: tvm.IRModule, kind: type[Spec]) -> list[Spec]:
    return [spec for value in values_of(module["main"].body) if (spec := spec_of(value, kind))]


def _rewrite_scope(
    scope: relax.SeqExpr, rewrite: Callable[[Graph], None], functions: dict[str, tirx.PrimFunc]
) -> relax.SeqExpr:
    blocks = []
    read_later = set(relax.analysis.free_vars(scope.body))
    for block in reversed(scope.blocks):
        graph = Graph(block, set(read_later), functions)
        for var in graph:
            if isinstance(choice := graph.value(var), relax.If):
                branches = (_rewrite_scope(b, rewrite, functions) for b in (choice.true_branch, choice.false_branch))
                graph.replace(var, relax.If(choice.cond, *branches))
        rewrite(graph)
        blocks.append(graph.block())
        read_later.update(relax.analysis.free_vars(relax.SeqExpr([blocks[-1]], relax.Tuple([]))))
    return relax.SeqExpr(blocks[::-1], scope.body)
