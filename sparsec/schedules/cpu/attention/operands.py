"""Move one head between its tensor, in any layout, and scratch memory of [feature][token]."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tvm import tirx

from sparsec.hardware import Cpu
from sparsec.ops.attention import Heads
from sparsec.schedules.cpu.panel_edges import transpose_routine
from sparsec.schedules.cpu.panels import LINE, PANEL
from sparsec.schedules.tir import (
    Expr,
    Function,
    Index,
    Pointer,
    ceil_div,
    divide,
    either,
    index,
    invoke,
    kernel,
    let,
    loop,
    remainder,
    scratch,
    smaller,
)


@dataclass(frozen=True)
class Strided:
    """A head's [token][feature], to be read as scalars."""

    data: Pointer
    token_stride: Index
    feature_stride: Index
    head: "Head | None" = None  # if it lies in token panels, each of which holds a piece
    paired: bool = False  # each scalar is two of bfloat16, along the axis that is summed over

    @property
    def known_strides(self) -> tuple[int | None, int | None]:
        token, feature = (size if isinstance(size, int) else None for size in (self.token_stride, self.feature_stride))
        return token, feature

    @contextmanager
    def pieces(self, first: Index, count: Expr, longest: int) -> Iterator[tuple[list[Pointer | Index], Index, Expr]]:
        """Cut these tokens into pieces with even strides: a routine's arguments, how many came before, their number."""
        strides = (self.token_stride, self.feature_stride)
        if self.head:
            with self.head.runs(first, count) as (place, done, length):
                yield [place, *strides], done, length
        elif not longest:
            yield [self.data + first * self.token_stride, *strides], 0, count
        else:
            with loop(blocks := let(ceil_div(count, longest))) as block:
                start, end = (let(divide(count * (block + side), blocks)) for side in range(2))
                yield [self.data + (first + start) * self.token_stride, *strides], start, let(end - start)


@dataclass(frozen=True)
class Rotary:
    cos: Pointer
    sin: Pointer
    cpu: Cpu


@dataclass(frozen=True)
class Head:
    where: Heads
    tensor: Pointer
    sequence: Expr
    number: Expr
    tokens: Expr  # in a sequence
    rotary: Rotary | None = None
    room: Expr | None = None  # of a cache or a packed batch, in tokens
    offset: Index = 0  # the sequence's first token in a packed batch, which counts as sequence 0

    def readable(self) -> Strided:
        """In place where it can be."""
        if self.where.stored != "float32":
            wide = scratch(self.tokens * self.where.size + LINE)
            with loop(0, self.tokens * self.where.size, LINE) as at:
                wide[at] = self.row(0)[0].load(at, LINE).astype(f"float32x{LINE}")
            return Strided(wide, self.where.size, 1)
        if is_read_in_place(self.where):
            return Strided(*self.row(0), 1)
        if not self.where.rotated:
            return Strided(self.tensor, 1, PANEL, self)
        return self.by_feature(spare=0)

    def by_feature(self, spare: int = 1) -> Strided:
        """A copy as [feature][token], with room for so many more tokens."""
        stride = let((ceil_div(self.tokens + spare, LINE) | index(1)) * LINE)  # odd, to spread over the cache
        staged, size = scratch(self.where.size * stride + spare * LINE), self.where.size
        if self.where.stored == "float32":
            self.gather(0, self.tokens, staged, stride)
        else:
            invoke(transpose_routine(), self.readable().data, size, staged, stride, self.tokens, size)
        return Strided(staged, 1, stride)

    def gather(self, first: Index, count: Expr, block: Pointer, stride: Index) -> None:
        size = self.where.size
        if self.where.layout == "panels":
            with self.runs(first, count) as (place, done, length):
                invoke(_copy_routine(), place, PANEL, block + done, stride, size, length)
        else:
            invoke(transpose_routine(), *self.row(first), block, stride, count, size)
        if self.rotary:
            row = self._token(first) * self.where.rotated
            tables = (self.rotary.cos + row, self.rotary.sin + row)
            invoke(
                _rotate_routine(self.where.rotated, self.where.interleaved, self.rotary.cpu),
                block,
                stride,
                count,
                *tables,
            )

    def scatter(self, first: Expr, count: Expr, block: Pointer, stride: Index) -> None:
        if self.where.layout == "panels":
            with self.runs(first, count) as (place, done, length):
                invoke(_copy_routine(), block + done, stride, place, PANEL, self.where.size, length)
        else:
            invoke(transpose_routine(), block, stride, *self.row(first), self.where.size, count)

    def row(self, token: Index) -> tuple[Pointer, int]:
        """Its place, and the distance to the next token's."""
        where = self.where
        if where.layout in ("heads", "cache"):
            room = self.tokens if self.room is None else self.room
            row = (self.sequence * where.count + self.number) * room + self.offset + token
            return self.tensor + row * where.size, where.size
        row = self._token(token)
        return self.tensor + row * where.features + where.start + self.number * where.step, where.features

    def _token(self, token: Index) -> Expr:
        """Its number in the whole batch."""
        return self.sequence * self.tokens + self.offset + token

    @contextmanager
    def runs(self, first: Index, count: Expr) -> Iterator[tuple[Pointer, Expr, Expr]]:
        """For each panel that holds some of these tokens: where they start, how many came before, and their number."""
        begin = let(self._token(first))
        feature = self.where.start + self.number * self.where.step
        with loop(divide(begin, PANEL), ceil_div(begin + count, PANEL)) as panel:
            start = let(tirx.max(begin, panel * PANEL))
            place = self.tensor + (panel * self.where.features + feature) * PANEL + remainder(start, PANEL)
            yield place, let(start - begin), let(smaller(begin + count, (panel + 1) * PANEL) - start)


def is_read_in_place(heads: Heads) -> bool:
    return heads.layout != "panels" and not heads.rotated


@kernel("copy_block")
def _copy_routine(f: Function) -> None:
    """It writes nothing past a row's end, since another thread may own the tokens there."""
    source, source_stride = f.pointer("source"), f.integer("source_stride")
    result, result_stride = f.pointer("result"), f.integer("result_stride")
    rows, columns = f.integer("rows"), f.integer("columns")

    def copy(lanes: int) -> None:
        with loop(0, columns, lanes) as start:
            column = let(smaller(start, columns - lanes))
            with loop(rows) as row:
                result[row * result_stride + column] = source.load(row * source_stride + column, lanes)

    def widest(lanes: int) -> None:
        either(columns >= lanes, lambda: copy(lanes), lambda: widest(lanes // 2) if lanes > 2 else copy(1))

    widest(LINE)


@kernel("rotate_heads")
def _rotate_routine(f: Function, size: int, interleaved: bool, cpu: Cpu) -> None:
    """The first `size` features, in place, on whole vectors of tokens. The tables are [token][size]."""
    block, stride, tokens = f.pointer("block"), f.integer("stride"), f.integer("tokens")
    tables = [f.pointer("cos"), f.pointer("sin")]
    cos, sin = scratch(size * LINE), scratch(size * LINE)
    half, lanes = size // 2, cpu.lanes
    with loop(0, tokens, LINE) as first:
        count = let(smaller(tokens - first, LINE))
        for table, turned in zip(tables, (cos, sin), strict=True):
            invoke(transpose_routine(), table + first * size, size, turned, LINE, count, size)
        with loop(0, count, lanes) as token, loop(half) as low:
            rows = (2 * low, 2 * low + 1) if interleaved else (low, low + half)
            x, y = (let(block.load(row * stride + first + token, lanes)) for row in rows)
            c, s = ([table.load(row * LINE + token, lanes) for row in rows] for table in (cos, sin))
            block[rows[0] * stride + first + token] = x * c[0] - y * s[0]
            block[rows[1] * stride + first + token] = y * c[1] + x * s[1]
