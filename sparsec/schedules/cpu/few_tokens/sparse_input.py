"""Products whose left side is a sparse input: one int32 array of CSR's starts, columns and fp32 values."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

from tvm import tirx

from sparsec.epilogues import Step
from sparsec.formats.lookup import Lookup
from sparsec.hardware import Cpu
from sparsec.schedules.cpu.encodings.widened import load_weights
from sparsec.schedules.cpu.few_tokens.epilogue import RowEpilogue
from sparsec.schedules.cpu.few_tokens.lanes import per_line
from sparsec.schedules.tir import (
    Expr,
    Function,
    Pointer,
    Register,
    function,
    index,
    invoke,
    kernel,
    let,
    loop,
    parallel,
    prefetch,
    remainder,
    scratch,
    splat,
)

_AHEAD = 8  # entries; past the last it finds values or padding, which only mislead a prefetch
_VECTORS = (8, 4, 2)


def lookup_layer(format: Lookup, dtypes: Sequence[str], outputs: int, steps: Sequence[Step], cpu: Cpu) -> tirx.PrimFunc:
    """(x, *operands, *constants, *arrays, tokens, y)"""
    add_row = (_add_dense if format.is_dense else _add_scattered)(tuple(dtypes), cpu)
    with function(f"{format.name}_lookup", (dtypes, outputs, [step.key for step in steps], cpu)) as f:
        x = f.pointer("x", "int32")
        epilogue = RowEpilogue(f, steps, outputs, cpu.lanes)
        arrays = [f.pointer(f"array{number}", dtype) for number, dtype in enumerate(dtypes)]
        tokens, y = f.integer("tokens"), f.pointer("y")
        with parallel(tokens) as token:
            sums = scratch(outputs + cpu.lanes)
            invoke(add_row, x, token, tokens, outputs, sums, *arrays)
            epilogue.finish_band(sums, y, token, index(0), index(outputs))
            epilogue.finish_row(y, token)
    return f.built


@kernel("sparse_matmul")
def sparse_matmul(f: Function, cpu: Cpu) -> None:
    """(x, right, tokens, outputs, y), such as a graph's adjacency times its features."""
    x, right = f.pointer("x", "int32"), f.pointer("right")
    tokens, outputs, y = f.integer("tokens"), f.integer("outputs"), f.pointer("y")
    with parallel(tokens) as token:
        sums = scratch(outputs + cpu.lanes)
        invoke(_add_dense(("float32",), cpu), x, token, tokens, outputs, sums, right)
        with loop(outputs) as output:
            y[token * outputs + output] = sums[output]


@dataclass(frozen=True)
class _Row:
    """One row of the input, and the sums that it gives. Those may be written up to a vector past their end."""

    columns: Pointer
    values: Pointer
    entries: Expr
    outputs: Expr
    sums: Pointer
    arrays: Sequence[Pointer]

    def column(self, entry: Expr) -> Expr:
        return let(index(self.columns[entry]))

    def value(self, entry: Expr) -> Expr:
        return let(tirx.reinterpret("float32", self.values[entry]))


@contextmanager
def _row_routine(family: str, dtypes: tuple[str, ...], cpu: Cpu) -> Iterator[tuple[Function, _Row]]:
    with function(family, (dtypes, cpu)) as f:
        x, token, tokens = f.pointer("x", "int32"), f.integer("token"), f.integer("tokens")
        outputs, sums = f.integer("outputs"), f.pointer("sums")
        arrays = [f.pointer(f"array{number}", dtype) for number, dtype in enumerate(dtypes)]
        columns, entries = x + let(tokens + 1 + index(x[token])), let(index(x[token + 1] - x[token]))
        yield f, _Row(columns, columns + let(index(x[tokens])), entries, outputs, sums, arrays)


@cache
def _add_dense(dtypes: tuple[str, ...], cpu: Cpu) -> tirx.PrimFunc:
    with _row_routine("add_dense_rows", dtypes, cpu) as (f, row):
        (table,) = row.arrays
        done = index(0)
        for vectors in (*_VECTORS, 1):
            width = vectors * cpu.lanes
            end = let(row.outputs - remainder(row.outputs, width)) if vectors > 1 else row.outputs
            with loop(done, end, width) as first:
                totals = {at: Register(splat(0.0, cpu.lanes)) for at in range(0, width, cpu.lanes)}
                with loop(row.entries) as entry:
                    coming = table + let(row.column(entry + _AHEAD) * row.outputs + first)
                    for at in range(0, width, per_line(table)):
                        prefetch(coming + at)
                    own, factor = let(row.column(entry) * row.outputs + first), splat(row.value(entry), cpu.lanes)
                    for at, total in totals.items():
                        total.add(factor * load_weights(table, own + at, cpu.lanes, cpu))
                for at, total in totals.items():
                    row.sums[first + at] = total.get()
            done = end
    return f.built


@cache
def _add_scattered(dtypes: tuple[str, ...], cpu: Cpu) -> tirx.PrimFunc:
    with _row_routine("add_scattered_rows", dtypes, cpu) as (f, row):
        starts, outputs, values = row.arrays
        with loop(0, row.outputs, cpu.lanes) as at:
            row.sums[at] = splat(0.0, cpu.lanes)
        with loop(row.entries) as entry:
            prefetch(starts + row.column(entry + _AHEAD))
            coming = let(index(starts[row.column(tirx.min(entry + _AHEAD // 2, row.entries - 1))]))
            for array in (outputs, values, values + per_line(values)):
                prefetch(array + coming)
            column, factor = row.column(entry), row.value(entry)
            with loop(let(index(starts[column])), let(index(starts[column + 1]))) as at:
                output = let(index(outputs[at]))
                row.sums[output] = row.sums[output] + factor * load_weights(values, at, 1, cpu)
    return f.built
