"""Arithmetic on sizes, and what the importer has learnt about the symbolic ones."""

import bisect
import functools
import operator
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

import tvm
import tvm_ffi
from tvm import tirx

from sparsec.errors import ModelError
from sparsec.ir import Size

Condition: TypeAlias = bool | tirx.Expr

LARGEST = 2**31 - 1  # of a dynamic dimension
_MOST_PARTS = 32


def expression(size: Size) -> tirx.Expr:
    return tirx.IntImm("int64", size) if isinstance(size, int) else size


def same(first: Size, second: Size) -> bool:
    """Whether the two are spelt alike."""
    if isinstance(first, int) or isinstance(second, int):
        return isinstance(first, int) and isinstance(second, int) and first == second
    return first.same_as(second) or tvm_ffi.structural_equal(first, second)


def equal(first: Size, second: Size) -> Condition:
    return first == second if _fixed(first, second) else tirx.EQ(expression(first), expression(second))


def unequal(first: Size, second: Size) -> Condition:
    return first != second if _fixed(first, second) else tirx.NE(expression(first), expression(second))


def any_of(conditions: Iterable[Condition]) -> Condition:
    undecided = [condition for condition in conditions if condition is not False]
    if any(condition is True for condition in undecided):
        return True
    return functools.reduce(tirx.Or, undecided) if undecided else False


def all_of(conditions: Iterable[Condition]) -> Condition:
    undecided = [condition for condition in conditions if condition is not True]
    if any(condition is False for condition in undecided):
        return False
    return functools.reduce(tirx.And, undecided) if undecided else True


def choose(condition: Condition, then: Size, otherwise: Size) -> Size:
    if isinstance(condition, bool):
        return then if condition else otherwise
    return tirx.Select(condition, expression(then), expression(otherwise))


def least(first: Size, second: Size) -> Size:
    return min(first, second) if _fixed(first, second) else tirx.min(expression(first), expression(second))


def most(first: Size, second: Size) -> Size:
    return max(first, second) if _fixed(first, second) else tirx.max(expression(first), expression(second))


def product(sizes: Iterable[Size]) -> Size:
    return functools.reduce(operator.mul, sizes, 1)


def variables(value: Size) -> list[tirx.Var]:
    return [] if isinstance(value, int) else list(tirx.analysis.undefined_vars(value))


def is_long(size: Size) -> bool:
    """Whether TVM would be slow with formulas that are built on this one."""
    if isinstance(size, int | tirx.Var):
        return False
    parts: list[tirx.Expr] = []
    tvm_ffi.structural_walk(size, (tirx.Expr, lambda part: parts.append(part)))
    return len(parts) > _MOST_PARTS


def spell(size: Size) -> str:
    """As a message shows it."""
    if isinstance(size, int | tirx.IntImm):
        return str(int(size))
    if isinstance(size, tirx.Var):
        return size.name
    forms = {
        tirx.Add: "({} + {})",
        tirx.Sub: "({} - {})",
        tirx.Mul: "{} * {}",
        tirx.FloorDiv: "({} // {})",
        tirx.Min: "min({}, {})",
        tirx.Max: "max({}, {})",
    }
    return forms[type(size)].format(spell(size.a), spell(size.b)) if type(size) in forms else "a computed size"


def spell_shape(shape: Sequence[Size]) -> str:
    return f"[{', '.join(map(spell, shape))}]"


@dataclass(frozen=True)
class Case:
    """The inputs that one program of a module is for."""

    general: bool = False  # whether every dynamic size is its own, and may be a 1 that broadcasts
    unusual: frozenset[str] = frozenset()  # the forks that it takes the other way


USUAL = Case()


class Facts:
    """Bounds and equalities of the symbolic sizes. Each one that was assumed is a requirement that `run` checks."""

    def __init__(self, case: Case = USUAL) -> None:
        self.case = case
        self.assumed = False  # whether sizes were taken to be equal that a general program would broadcast
        self.forks: list[str] = []  # the decisions on a rank that were taken, in order
        self.requirements: list[tuple[tirx.Expr, str]] = []
        self.subject = "The model"  # who needs the next requirement
        self._analyzer = tvm.sym.Analyzer()
        self._age: dict[tirx.Var, int] = {}
        self._measured: set[tirx.Var] = set()
        self._replaced: dict[tirx.Var, tirx.Expr] = {}
        self._checked: set[str] = set()
        self._excuses: list[Condition] = []
        self._decided: dict[str, bool] = {}

    def variable(self, name: str, measured: bool = False) -> tirx.Var:
        """A size that is never negative. A measured one depends on the values of tensors."""
        variable = tirx.Var(name, "int64")
        self._age[variable] = len(self._age)
        self._analyzer.update(variable, tvm.sym.ConstIntBound(0, 2**62 if measured else LARGEST))
        if measured:
            self._measured.add(variable)
        return variable

    def is_measured(self, size: Size) -> bool:
        return bool(self._measured) and any(variable in self._measured for variable in variables(size))

    def simplify(self, size: Any) -> Any:
        if isinstance(size, int):
            return size
        if self._replaced:
            size = tvm_ffi.structural_map(size, (tirx.Var, lambda old: self._replaced.get(old, old)), order="post")
        if not isinstance(size, tirx.Var):
            size = self._analyzer.simplify(size)
        return int(size) if isinstance(size, tirx.IntImm) else size

    def bounds(self, size: Size) -> tuple[int, int]:
        if isinstance(size, int):
            return size, size
        bound = self._analyzer.const_int_bound(size)
        return bound.min_value, bound.max_value

    def for_large_sizes(self, size: tirx.Expr) -> Size:
        """Its value when no variable is at an edge such as 0 or 1."""
        return self.simplify(tvm_ffi.structural_map(size, (tirx.Var, lambda _: expression(1 << 10)), order="post"))

    def decide(self, condition: Condition) -> Condition:
        """True or False if that is certain, and otherwise the simplified condition."""
        simple = self.simplify(condition)
        return bool(simple) if isinstance(simple, int) else simple

    def require(self, condition: Condition, need: str) -> None:
        """`need` completes the sentence "The node needs"."""
        condition = any_of([*self._excuses, self.decide(condition)])
        if condition is False:
            raise ModelError(f"needs {need}")
        if not isinstance(condition, bool) and (key := self.key(condition)) not in self._checked:
            self._checked.add(key)
            self.requirements.append((condition, f"{self.subject} needs {need}"))

    def require_positive(self, size: Size, need: str) -> None:
        """Also raises the lower bound of the size's variable, so that later formulas need no case for its sign."""
        size = self.simplify(size)
        self.require(size >= 1, need)
        if self.bounds(size)[0] >= 1 or len(found := variables(size)) != 1:
            return
        self._bound(found[0], *self._range_where(found[0], size, 1, 2**62))

    def may_be_stretched(self, size: Size, to: Size) -> bool:
        """Whether the size could be 1 while the other is not."""
        low, high = self.bounds(size)
        if not low <= 1 <= high or len(found := variables(size)) != 1:
            return low <= 1 <= high
        before = self.bounds(found[0])
        self._bound(found[0], *self._range_where(found[0], size, 1, 1))
        (low, high), other = self.bounds(size), self.bounds(to)
        self._bound(found[0], *before)
        return low <= 1 <= high and other != (1, 1)

    def fork(self, name: str, condition: Condition, usual: bool, need: str) -> bool:
        """Decide a condition that a rank depends on, and require that. Other programs are for the other way."""
        if isinstance(condition := self.decide(condition), bool):
            return condition
        if (key := self.key(condition)) not in self._decided:
            self.forks.append(name)
            self._decided[key] = holds = usual != (name in self.case.unusual)
            self.require(condition if holds else tirx.Not(condition), need)
            if isinstance(condition, tirx.EQ if holds else tirx.NE):
                self.unify(condition.a, condition.b, need)
        return self._decided[key]

    def unify(self, first: Size, second: Size, need: str = "") -> Size:
        """Require two sizes to be equal, and return the simpler."""
        first, second = self.simplify(first), self.simplify(second)
        if same(first, second):
            return first
        simpler, other = sorted((first, second), key=self._complexity)
        if same(self.simplify(simpler - other), 0):
            return simpler
        if not self._unify_clamped(simpler, other):
            self.require(equal(first, second), need or f"{spell(other)} to equal {spell(simpler)}")
            for old, new in ((other, simpler), (simpler, other)):
                if isinstance(old, tirx.Var) and old not in set(variables(new)) and not self.is_measured(new):
                    self._replace(old, new)
                    return new
            if isinstance(other, tirx.Var) and isinstance(simpler, tirx.Var):
                self._replace(other, simpler)
        return simpler

    @contextmanager
    def unless(self, excuse: Condition) -> Iterator[None]:
        """What is learnt in a branch holds only there, and is not checked when the branch is skipped."""
        analyzer, replaced, decided = self._analyzer, self._replaced, self._decided
        self._analyzer, self._replaced, self._decided = analyzer.clone(), dict(replaced), dict(decided)
        self._excuses.append(excuse)
        try:
            yield
        finally:
            self._excuses.pop()
            self._analyzer, self._replaced, self._decided = analyzer, replaced, decided

    def mark(self) -> tuple[int, int]:
        """How many variables and requirements there are so far."""
        return len(self._age), len(self.requirements)

    def is_newer(self, size: Size, mark: tuple[int, int]) -> bool:
        return any(self._age[variable] >= mark[0] for variable in variables(size))

    def forget_since(self, mark: tuple[int, int]) -> None:
        """For code that was imported and then dropped."""
        self._checked -= {self.key(condition) for condition, _ in self.requirements[mark[1] :]}
        del self.requirements[mark[1] :]

    def _unify_clamped(self, plain: Size, clamped: Size) -> bool:
        """A slice of a table is min(length, limit) long. It equals the length only while that fits the table."""
        if not (isinstance(clamped, tirx.Min) and isinstance(clamped.b, tirx.IntImm)):
            return False
        length, limit = clamped.a, int(clamped.b)
        low, high = self.bounds(length)
        if same(plain, length):
            self.require(length <= limit, f"{spell(length)} to be at most {limit}")
            high = min(high, limit)
        elif same(plain, limit):
            self.require(length >= limit, f"{spell(length)} to be at least {limit}")
            low = max(low, limit)
        else:
            return False
        if isinstance(length, tirx.Var):
            self._bound(length, low, high)
        return True

    def _bound(self, variable: tirx.Var, low: int, high: int) -> None:
        self._analyzer.update(variable, tvm.sym.ConstIntBound(low, high), override=True)

    def _range_where(self, variable: tirx.Var, size: Size, least: int, most: int) -> tuple[int, int]:
        """Outside this range of the variable, the size is surely below `least` or above `most`."""
        low, high = self.bounds(variable)

        def may_hold(first: int, last: int) -> bool:
            self._bound(variable, first, last)
            found = self.bounds(size)
            return found[1] >= least and found[0] <= most

        first = low + bisect.bisect_left(range(low, high), True, key=lambda limit: may_hold(low, limit))
        last = high - bisect.bisect_left(range(high, first, -1), True, key=lambda limit: may_hold(limit, high))
        self._bound(variable, low, high)
        return first, last

    def _replace(self, old: tirx.Var, new: Size) -> None:
        self._replaced[old] = expression(new)
        for variable, value in self._replaced.items():
            self._replaced[variable] = expression(self.simplify(value))

    def _complexity(self, size: Size) -> tuple[int, int]:
        if isinstance(size, int):
            return 0, 0
        return (1, self._age.get(size, 0)) if isinstance(size, tirx.Var) else (2, len(spell(size)))

    def key(self, value: tirx.Expr) -> str:
        """Equal for equal expressions, even where different variables have one name."""
        return f"{value} {[self._age.get(variable) for variable in variables(value)]}"


def _fixed(*sizes: Size) -> bool:
    return all(isinstance(size, int) for size in sizes)
