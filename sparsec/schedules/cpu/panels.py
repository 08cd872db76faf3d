"""Token panels, the layout of the activations around linear layers: [ceil(tokens / 64)][features][64].

Each vector lane is a token. A weight is then one broadcast, a norm or a softmax needs no shuffle, and no layer
transposes. A panel's width is its number of tokens, rounded up to the granule; lanes past the width hold nothing.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from sparsec.hardware import Cpu
from sparsec.schedules.tir import Expr, Index, ceil_div, either, let, loop, smaller

PANEL = 64
LINE = 16  # fp32 values in a cache line


def granule(cpu: Cpu) -> int:
    return max(cpu.lanes, 8)


def panel_widths(tokens: Index, cpu: Cpu) -> tuple[int, ...]:
    """The widths that can occur, widest first. Each gets code of its own."""
    step = granule(cpu)
    if not isinstance(tokens, int):
        return tuple(range(PANEL, 0, -step))
    last = ceil_div(tokens % PANEL or PANEL, step) * step
    return (PANEL, last) if tokens > PANEL and last != PANEL else (last,)


def width_of(panel: Expr, tokens: Expr, cpu: Cpu) -> Expr:
    step = granule(cpu)
    return let(smaller(ceil_div(tokens - panel * PANEL, step) * step, PANEL))


def for_width(width: Expr, widths: Sequence[int], emit: Callable[[int], object]) -> None:
    """Branch to the code for this width."""
    if len(widths) == 1:
        emit(widths[0])
    else:
        either(width == widths[0], partial(emit, widths[0]), partial(for_width, width, widths[1:], emit))


def register_groups(vectors: int, most: int, lanes: int) -> Iterator[tuple[Index, int]]:
    """Cover a panel's vectors in near-equal groups of at most `most`: each group's first token, and its size."""
    groups = ceil_div(vectors, most)
    size, larger = divmod(vectors, groups)
    for first, count, group in ((0, larger, size + 1), (larger * (size + 1), groups - larger, size)):
        if count == 1:
            yield first * lanes, group
        elif count:
            with loop(first * lanes, (first + count * group) * lanes, group * lanes) as token:
                yield token, group


def chunks(width: int, cpu: Cpu) -> Iterator[tuple[Index, int]]:
    """Cover a panel's width with vectors of up to four registers, whose long dependent chains LLVM interleaves."""
    done = 0
    for lanes in (4 * cpu.lanes, 2 * cpu.lanes, cpu.lanes):
        count = (width - done) // lanes
        if count == 1:
            yield done, lanes
        elif count:
            with loop(done, done + count * lanes, lanes) as token:
                yield token, lanes
        done += count * lanes
