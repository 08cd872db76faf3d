"""Symbolic sizes in the host function: binding them, computing with them and checking conditions on them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import tvm_ffi
from tvm import tirx

from sparsec.backend.code import Code, extern
from sparsec.errors import UnsupportedError
from sparsec.ir import Size
from sparsec.schedules.tir import Expr, index

_DIVISIONS = (tirx.Div, tirx.Mod, tirx.FloorDiv, tirx.FloorMod)


@dataclass(frozen=True)
class _Check:
    needs: tuple[tirx.Var, ...]
    emit: Callable[[], None]


class Sizes:
    """A bound variable lives in a cell. A check waits until all its variables are bound."""

    def __init__(self, code: Code) -> None:
        self._code = code
        self._bound: dict[tirx.Var, tuple[Size, str]] = {}  # the value, and where it came from
        self._computed: dict[object, Expr] = {}
        self._waiting: list[_Check] = []

    def value(self, size: Size) -> Size:
        """A size of the Relax function, as a number or a cell."""
        if isinstance(size, int | tirx.IntImm):
            return int(size)
        if size in self._bound:
            return self._bound[size][0]
        key = tvm_ffi.StructuralKey(size)  # type: ignore[call-arg]  # its stub is wrong
        return self._once(key, lambda: index(self.translate(size)))

    def translate(self, expr: Expr) -> Expr:
        return tvm_ffi.structural_map(expr, [(tirx.Var, self._variable), (_DIVISIONS, _safe_division)])

    def product(self, sizes: Sequence[Size], factor: int = 1) -> Size:
        """Of sizes that `value` gave. It cannot overflow, and is negative if any of them is."""
        dynamic = []
        for size in sizes:
            if isinstance(size, int):
                factor *= size
            else:
                dynamic.append(size)
        if not dynamic:
            return min(factor, 1 << 56)

        def multiply() -> Expr:
            total = index(min(factor, 1 << 56))
            for size in dynamic:
                total = extern("sparsec_times", total, size)
            return total

        return self._once((factor, *sorted(self._code.cell_of(size) for size in dynamic)), multiply)

    def match(self, pattern: Sequence[Size], actual: Sequence[Size], subject: str) -> None:
        """Bind the pattern's new variables, and check its other sizes."""
        for axis, (expected, size) in enumerate(zip(pattern, actual, strict=True)):
            if isinstance(expected, tirx.Var) and expected not in self._bound:
                self._bound[expected] = (size, f"axis {axis} of {subject}")
            else:
                self._expect(expected, size, subject, axis)

    def require(self, condition: Expr, message: str) -> None:
        needs = _variables(condition)

        def emit() -> None:
            notes = [(f"{', ' if at else ' ('}{size.name} = ", self.value(size)) for at, size in enumerate(needs)]
            self._code.refuse(tirx.Not(self.translate(condition)), message, notes, ")")

        self._waiting.append(_Check(needs, emit))

    def check(self) -> None:
        """Emit, in order, the checks that can now be made."""
        waiting, self._waiting = self._waiting, []
        for check in waiting:
            if all(variable in self._bound for variable in check.needs):
                check.emit()
            else:
                self._waiting.append(check)

    @contextmanager
    def branch(self) -> Iterator[None]:
        """What a branch binds or computes is unknown after it."""
        bound, computed = dict(self._bound), dict(self._computed)
        yield
        self._bound, self._computed = bound, computed

    def _expect(self, expected: Size, size: Size, subject: str, axis: int) -> None:
        def emit() -> None:
            wanted = self.value(expected)
            if wanted is size or (isinstance(wanted, int) and isinstance(size, int) and wanted == size):
                return
            why = f" ({expected.name}, from {self._bound[expected][1]})" if isinstance(expected, tirx.Var) else ""
            notes = [(" has size ", size), (f" on axis {axis} of its shape, but the model needs ", wanted)]
            self._code.refuse(tirx.NE(index(size), index(wanted)), subject, notes, why)

        self._waiting.append(_Check(() if isinstance(expected, int) else _variables(expected), emit))

    def _once(self, key: object, compute: Callable[[], Expr]) -> Expr:
        if key not in self._computed:
            self._computed[key] = self._code.keep(compute())
        return self._computed[key]

    def _variable(self, variable: tirx.Var) -> Expr:
        if variable not in self._bound:
            raise UnsupportedError(f"the size {variable.name} cannot be worked out from the model's inputs")
        return index(self._bound[variable][0]).astype(str(variable.ty))


def _variables(expr: Expr) -> tuple[tirx.Var, ...]:
    return tuple(tirx.analysis.undefined_vars(expr))


def _safe_division(division: Any) -> Expr:
    """An empty input can make a divisor zero, which would be a signal."""
    if isinstance(division.b, tirx.IntImm) and division.b.value != 0:
        return division
    zero, one = (tirx.const(value, str(division.b.ty)) for value in (0, 1))
    return type(division)(division.a, tirx.Select(tirx.EQ(division.b, zero), one, division.b))
