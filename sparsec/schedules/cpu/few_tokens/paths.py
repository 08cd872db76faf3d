"""The variants of a few-token kernel, and when each one runs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, TypeAlias

from tvm import tirx

from sparsec.formats.few_tokens.base import RowFormat
from sparsec.formats.few_tokens.columns import Csc
from sparsec.formats.few_tokens.grouped import Grouped
from sparsec.hardware import Cpu
from sparsec.schedules.cpu.few_tokens import columns, expanded, gathered
from sparsec.schedules.cpu.few_tokens.grouped.dense import GroupedColumn, multiply_dense
from sparsec.schedules.cpu.few_tokens.grouped.digits import round_inputs
from sparsec.schedules.cpu.few_tokens.grouped.tiles import multiply_tiles
from sparsec.schedules.cpu.few_tokens.grouped.windows import multiply_windows

MOST_LISTED_TOKENS = 4
SWITCH_DENSITY = 0.3  # of the inputs; CSC costs more for each weight than gathering does
NARROW, WIDE = 4, 16  # tokens that sliced ELL takes at a time

_MANY = max(MOST_LISTED_TOKENS, NARROW) + 1  # all counts from here on share a path


@dataclass(frozen=True)
class Path:
    """`prepare` is (x, prepared, listed, tokens, inputs), and `multiply` a band routine that reads what it wrote."""

    most_tokens: int | None
    prepare: tirx.PrimFunc | None
    multiply: tirx.PrimFunc
    sparse: "Path | None" = None  # taken instead when few of the inputs that it lists are non-zero


# The path for a format, its arrays' types, so many tokens, and whether inputs that are zero may be skipped.
MakePath: TypeAlias = Callable[[Any, Mapping[str, str], Cpu, int, bool], Path]


def is_widened(format: Grouped, tokens: int) -> bool:
    """Whether so many tokens are multiplied in fp32, which is then faster than several digits are."""
    return format.is_dense and format.coding.digits > 1 and tokens > MOST_LISTED_TOKENS


def paths_of(
    make: MakePath, format: RowFormat, dtypes: Mapping[str, str], cpu: Cpu, tokens: range, skip: bool
) -> list[Path]:
    """Those that these token counts need, in order."""
    arrays = tuple(dtypes.items())
    paths = [_made(make, format, arrays, cpu, min(max(tokens[0], 1), _MANY), skip)]
    while (most := paths[-1].most_tokens) is not None and most < tokens[-1]:
        paths.append(_made(make, format, arrays, cpu, most + 1, skip))
    return paths


@cache
def _made(
    make: MakePath, format: RowFormat, arrays: tuple[tuple[str, str], ...], cpu: Cpu, tokens: int, skip: bool
) -> Path:
    return make(format, dict(arrays), cpu, tokens, skip)


def column_path(
    reader: columns.Column, format: RowFormat, dtypes: Mapping[str, str], cpu: Cpu, tokens: int, skip: bool
) -> Path:
    if tokens > MOST_LISTED_TOKENS:
        return Path(None, None, expanded.multiply_expanded(reader, reader.__name__, dtypes, cpu, format.tallest))
    return Path(tokens, columns.list_columns(tokens, skip), columns.add_columns(reader, dtypes, cpu, tokens))


def csc_path(format: Csc, dtypes: Mapping[str, str], cpu: Cpu, tokens: int, skip: bool, prefix: str = "") -> Path:
    return Path(None, columns.list_columns(1, skip), columns.scatter_columns(dtypes, cpu, format.height, prefix))


def sell_path(format: RowFormat, dtypes: Mapping[str, str], cpu: Cpu, tokens: int, skip: bool) -> Path:
    if tokens == 1:
        return Path(1, gathered.interleave(1), gathered.gather_one(dtypes, cpu))
    most, width = (NARROW, NARROW) if tokens <= NARROW else (None, WIDE)
    return Path(most, gathered.interleave(width), gathered.gather_many(dtypes, cpu, width))


def switched_path(format: RowFormat, dtypes: Mapping[str, str], cpu: Cpu, tokens: int, skip: bool) -> Path:
    sparse = csc_path(Csc(), dtypes, cpu, tokens, skip, "csc_") if tokens == 1 else None
    return replace(sell_path(format, dtypes, cpu, tokens, skip), sparse=sparse)


def grouped_path(format: Grouped, dtypes: Mapping[str, str], cpu: Cpu, tokens: int, skip: bool) -> Path:
    if is_widened(format, tokens):
        reader = partial(GroupedColumn, format)
        return Path(None, None, expanded.multiply_expanded(reader, format.coding, dtypes, cpu, format.tallest))
    most = MOST_LISTED_TOKENS if is_widened(format, _MANY) else None
    multiply = multiply_dense if format.is_dense else multiply_windows
    return Path(most, round_inputs(format.coding, cpu), multiply_tiles(format, dtypes, cpu, multiply, most is None))
