"""The calling convention of the routines that multiply one band."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from sparsec.schedules.tir import Expr, Function, Pointer, function, index, let


@dataclass(frozen=True)
class Band:
    """A routine adds the band's products to `sums`, which is [token][height]."""

    x: Pointer  # the inputs, in the form that the routine documents
    columns: Pointer  # a count, then the inputs that are not zero
    sums: Pointer
    arrays: Mapping[str, Pointer]
    number: Expr
    tokens: Expr
    inputs: Expr
    first: Expr
    height: Expr


@contextmanager
def band_routine(family: str, dtypes: Mapping[str, str], key: object) -> Iterator[tuple[Function, Band]]:
    with function(family, (key, dict(dtypes))) as routine:
        x, columns, sums = routine.pointer("x"), routine.pointer("listed", "int32"), routine.pointer("sums")
        arrays = {name: routine.pointer(name, dtype) for name, dtype in dtypes.items()}
        number, tokens, inputs = routine.integers("band", "tokens", "inputs")
        first = let(index(arrays["cuts"][number]))
        height = let(index(arrays["cuts"][number + 1]) - first)
        yield routine, Band(x, columns, sums, arrays, number, tokens, inputs, first, height)
