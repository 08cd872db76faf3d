"""The statements of the host function. All its values, addresses too, are int64 cells of the caller's frame."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

import tvm
from tvm import tirx

from sparsec.ir import Size
from sparsec.schedules.tir import Expr, index

Statement: TypeAlias = tirx.Stmt | Callable[[], tirx.Stmt]  # a callable waits until the memory plan is known

_STATEMENTS_A_FUNCTION = 256  # keeps LLVM's time linear in the length of the model


def extern(name: str, *arguments: Size | str, result: str = "int64") -> Expr:
    """Call a function of the C runtime, or a kernel. A pointer and an int64 are passed alike on every target."""
    return tirx.call_extern(result, name, *(index(value) if isinstance(value, int) else value for value in arguments))


class Code:
    def __init__(self) -> None:
        self._address = tirx.Var("cells", tvm.ir.PointerType(tvm.ir.PrimType("int64"), "global"))
        self._buffer = tirx.decl_buffer((index(1 << 30),), "int64", "cells")
        self._statements: list[Statement] = []
        self._programs: list[list[Statement]] = []
        self.cells = 0

    def new_cell(self) -> Expr:
        self.cells += 1
        return tirx.BufferLoad(self._buffer, [index(self.cells - 1)])

    def cell_of(self, cell: Expr) -> int:
        return int(cell.indices[0])

    def store(self, cell: Expr, value: Size) -> tirx.Stmt:
        return tirx.BufferStore(self._buffer, index(value), cell.indices)

    def add(self, statement: Statement) -> None:
        self._statements.append(statement)

    def keep(self, value: Size) -> Expr:
        cell = self.new_cell()
        self.add(self.store(cell, value))
        return cell

    def call(self, name: str, *arguments: Size) -> None:
        self.add(tirx.Evaluate(extern(name, *arguments)))

    def when(self, condition: Expr, *actions: Expr) -> None:
        self.add(tirx.IfThenElse(condition, sequence([tirx.Evaluate(action) for action in actions]), None))

    def refuse(self, condition: Expr, message: str, notes: Sequence[tuple[str, Size]], ending: str) -> None:
        """If the condition holds, fail with the message, each note's words and number, and the ending."""
        with self.block() as refusal:
            explanations = [
                extern("sparsec_explain", _text(words), number, _text(ending) if at == len(notes) else "")
                for at, (words, number) in enumerate(notes, 1)
            ]
            self.when(tirx.NE(extern("sparsec_refuse", _text(message)), index(0)), *explanations)
        self.add(tirx.IfThenElse(condition, sequence(refusal), None))

    @contextmanager
    def block(self) -> Iterator[list[Statement]]:
        """Collect statements apart from the rest."""
        outer, self._statements = self._statements, []
        yield self._statements
        self._statements = outer

    def either(self, condition: Expr, then: list[Statement], otherwise: list[Statement]) -> None:
        self.add(lambda: tirx.IfThenElse(condition, sequence(then), sequence(otherwise)))

    def repeat(self, condition: Expr, statements: list[Statement]) -> None:
        self.add(lambda: tirx.While(condition, sequence(statements)))

    def end_program(self) -> None:
        self._programs.append(self._statements)
        self._statements = []

    def functions(self, layout: Sequence[int], may_retry: Expr) -> dict[str, tirx.PrimFunc]:
        """sparsec_main, its parts, and sparsec_layout, which tells the C runtime how large a frame is."""
        parts: dict[str, Sequence[Statement]] = {}
        main: list[Statement] = []
        for number, statements in enumerate(self._programs):
            calls = []
            for start in range(0, len(statements), _STATEMENTS_A_FUNCTION):
                parts[name := f"sparsec_part_{len(parts)}"] = statements[start : start + _STATEMENTS_A_FUNCTION]
                calls.append(tirx.Evaluate(extern(name, self._address, result="int32")))
            if len(self._programs) > 1:
                attempt = tirx.IfThenElse(tirx.NE(extern("sparsec_attempt", number), index(0)), sequence(calls), None)
                calls = [tirx.IfThenElse(may_retry, attempt, None) if number else attempt]
            main += calls
        bodies = {
            **parts,
            "sparsec_main": main,
            "sparsec_layout": [tirx.BufferStore(self._buffer, index(n), [index(at)]) for at, n in enumerate(layout)],
        }
        return {name: self._function(name, statements) for name, statements in bodies.items()}

    def _function(self, name: str, statements: Sequence[Statement]) -> tirx.PrimFunc:
        declaration = tirx.DeclBuffer(self._buffer, data=self._address)
        body = sequence([declaration, *statements, tirx.Return(tirx.const(0, "int32"))])
        function = tirx.PrimFunc([self._address], body, tvm.ir.PrimType("int32"))
        return function.with_attrs({"global_symbol": name, "calling_conv": 0})


def sequence(statements: Sequence[Statement]) -> tirx.Stmt:
    ready = [statement if isinstance(statement, tirx.Stmt) else statement() for statement in statements]
    if len(ready) > 1:
        return tirx.SeqStmt(ready)
    return ready[0] if ready else tirx.Evaluate(tirx.const(0, "int32"))


def _text(words: str) -> str:
    return words.replace("\0", "\\0")
