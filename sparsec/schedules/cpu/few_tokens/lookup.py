"""Read rows of a dense layer's packed weight, for an embedding table that is tied to it."""

from collections.abc import Mapping

from tvm import tirx

from sparsec.formats.few_tokens.base import UNIT, RowFormat
from sparsec.hardware import Cpu
from sparsec.schedules.cpu.few_tokens.band import Band
from sparsec.schedules.cpu.few_tokens.expanded import Reader
from sparsec.schedules.tir import Register, function, index, let, loop, parallel, remainder, scratch


def lookup_kernel(reader: Reader, format: RowFormat, dtypes: Mapping[str, str], inputs: int, cpu: Cpu) -> tirx.PrimFunc:
    """(rows that are in range, *the format's arrays, bands, the number of rows, result)"""
    with function("tied_rows", (format, dict(dtypes), inputs, cpu)) as f:
        rows = f.pointer("rows", "int32")
        arrays = {name: f.pointer(f"weight_{name}", dtype) for name, dtype in dtypes.items()}
        bands, count, result = f.integer("bands"), f.integer("count"), f.pointer("result")
        with parallel(count) as token:
            row, found, unit = let(index(rows[token])), Register(index(0)), scratch(UNIT)
            with loop(1, bands) as later:
                found.add(index(index(arrays["cuts"][later]) <= row))
            number = let(found.get())
            first, end = (let(index(arrays["cuts"][number + side])) for side in range(2))
            band = Band(result, result, result, arrays, number, index(1), index(inputs), first, let(end - first))
            with loop(inputs) as column:
                vectors = reader(band, column, cpu).read(let(row - first - remainder(row, UNIT)))
                for at, vector in enumerate(vectors):
                    unit[at * cpu.lanes] = vector
                result[token * inputs + column] = unit[remainder(row, UNIT)]
    return f.built
