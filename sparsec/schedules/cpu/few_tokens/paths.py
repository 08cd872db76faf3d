"""The variants of a few-token kernel, and when each one runs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial

from tvm import tirx

from sparsec.formats.few_tokens.base import RowFormat
from sparsec.formats.few_tokens.columns import BitmaskColumns, Csc, DenseColumns
from sparsec.formats.few_tokens.gathered import CscOrSell, FewTokenSell
from sparsec.formats.few_tokens.grouped import Grouped, GroupedDense
from sparsec.hardware import Cpu
from sparsec.schedules.cpu.few_tokens import columns, expanded, gathered
from sparsec.schedules.cpu.few_tokens.grouped.dense import GroupedColumn, multiply_dense
from sparsec.schedules.cpu.few_tokens.grouped.digits import round_inputs
from sparsec.schedules.cpu.few_tokens.grouped.tiles import multiply_tiles
from sparsec.schedules.cpu.few_tokens.grouped.windows import multiply_windows

MOST_LISTED_TOKENS = 4
SWITCH_DENSITY = 0.3  # of the inputs; CSC costs more for each weight than gathering does
NARROW, WIDE = 4, 16  # tokens that sliced ELL takes at a time

_COLUMN_READERS: Mapping[type[RowFormat], columns.Column] = {
    DenseColumns: columns.DenseColumn,
    BitmaskColumns: columns.BitmaskColumn,
}


@dataclass(frozen=True)
class Path:
    """`prepare` is (x, prepared, listed, tokens, inputs), and `multiply` a band routine that reads what it wrote."""

    most_tokens: int | None
    prepare: tirx.PrimFunc | None
    multiply: tirx.PrimFunc
    sparse: "Path | None" = None  # taken instead when few of the inputs that it lists are non-zero


def column_reader(format: RowFormat) -> expanded.Reader:
    return partial(GroupedColumn, format) if isinstance(format, GroupedDense) else _COLUMN_READERS[type(format)]


def is_widened(format: Grouped, tokens: int) -> bool:
    """Whether so many tokens are multiplied in fp32, which is then faster than several digits are."""
    return format.is_dense and format.coding.digits > 1 and tokens > MOST_LISTED_TOKENS


def paths_of(format: RowFormat, dtypes: Mapping[str, str], cpu: Cpu, tokens: range, skip: bool) -> list[Path]:
    """Those that these token counts need, in order."""
    paths = []
    for most, make in _makers(format, tuple(dtypes.items()), cpu, skip).items():
        if most is None or most >= tokens[0]:
            paths.append(make())
        if most is not None and most >= tokens[-1]:
            break
    return paths


@cache
def _makers(
    format: RowFormat, arrays: tuple[tuple[str, str], ...], cpu: Cpu, skip: bool
) -> dict[int | None, Callable[[], Path]]:
    dtypes = dict(arrays)

    def scattered(height: int, prefix: str) -> Path:
        return Path(None, columns.list_columns(1, skip), columns.scatter_columns(dtypes, cpu, height, prefix))

    def one() -> Path:
        sparse = scattered(1, "csc_") if isinstance(format, CscOrSell) else None
        return Path(1, gathered.interleave(1), gathered.gather_one(dtypes, cpu), sparse)

    def many(most: int | None, width: int) -> Callable[[], Path]:
        return cache(lambda: Path(most, gathered.interleave(width), gathered.gather_many(dtypes, cpu, width)))

    def widened(key: object) -> Path:
        return Path(None, None, expanded.multiply_expanded(column_reader(format), key, dtypes, cpu, format.tallest))

    def rounded(own: Grouped, most: int | None) -> Path:
        multiply = multiply_dense if own.is_dense else multiply_windows
        return Path(most, round_inputs(own.coding, cpu), multiply_tiles(own, dtypes, cpu, multiply, most is None))

    if isinstance(format, Grouped):
        most = MOST_LISTED_TOKENS if is_widened(format, MOST_LISTED_TOKENS + 1) else None
        integer = {most: cache(partial(rounded, format, most))}
        return {**integer, None: cache(partial(widened, format.coding))} if most else {**integer}
    if isinstance(format, Csc):
        return {None: cache(lambda: scattered(format.height, ""))}
    if isinstance(format, FewTokenSell):
        return {1: cache(one), NARROW: many(NARROW, NARROW), None: many(None, WIDE)}

    reader = _COLUMN_READERS[type(format)]

    def listed(count: int) -> Callable[[], Path]:
        return cache(
            lambda: Path(count, columns.list_columns(count, skip), columns.add_columns(reader, dtypes, cpu, count))
        )

    makers: dict[int | None, Callable[[], Path]] = {n: listed(n) for n in range(1, MOST_LISTED_TOKENS + 1)}
    makers[None] = cache(partial(widened, reader.__name__))
    return makers
