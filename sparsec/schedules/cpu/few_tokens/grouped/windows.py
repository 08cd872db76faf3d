"""Multiply sparse 4-bit weights, whose inputs a byte shuffle picks from a window.

The number of steps varies from span to span, and a loop for each would be mispredicted. So one loop keeps a running
sum in 16 bits, and notes it for the span that it is in. A second scales the differences, which wrapping leaves right.
"""

from itertools import product

from tvm import tirx

from sparsec.formats.few_tokens.grouped import STREAMS
from sparsec.formats.few_tokens.windows import SLAB, STEP_BYTES, WINDOW
from sparsec.hardware import Cpu
from sparsec.schedules.cpu.few_tokens.grouped.tiles import Tile
from sparsec.schedules.cpu.few_tokens.lanes import per_line, pick_bytes
from sparsec.schedules.cpu.integer.dot import as_type, shuffle
from sparsec.schedules.tir import (
    Expr,
    Pointer,
    Register,
    index,
    lanes_of,
    let,
    loop,
    prefetch,
    scratch,
    smaller,
    splat,
    view,
)

_AHEAD_BYTES = 512


def multiply_windows(tile: Tile) -> None:
    coding, arrays, cpu = tile.format.coding, tile.band.arrays, tile.cpu
    width = min(4 * cpu.lanes, STEP_BYTES)
    keys = list(product(range(len(tile.streams)), range(len(tile.rows))))
    record = len(keys) * SLAB
    noted = scratch((coding.spans + 1) * record, "int16")  # [span, after one of zeros][stream][digit row][row]
    noted[0] = splat(0, record, "int16")
    totals = {
        (key, part): Register(splat(0, width // 2, "int16")) for key in keys for part in range(0, STEP_BYTES, width)
    }
    columns = [Register(index(0)) for _ in tile.streams]
    inputs = [view(row.words, "int8") for row in tile.rows]
    sources = [view(arrays["entries"] + stream * index(arrays["steps"][0]) * STEP_BYTES) for stream in tile.streams]

    start, end = (let(index(arrays["starts"][tile.number + side])) for side in range(2))
    scales = arrays["scales"] + let(tile.place(index(0), 0))
    with loop(start, end) as step:
        if tile.cold:
            prefetch(scales + smaller((step - start) * per_line(scales), coding.spans * tile.format.tile))
        for source, stream in enumerate(tile.streams):
            if tile.cold:
                prefetch(sources[source] + (step * STEP_BYTES + _AHEAD_BYTES))
            columns[source].add(index(arrays["moves"][step * STREAMS + stream]))
            column = let(columns[source].get())
            span = let(column >> (coding.span.bit_length() - 1))
            for part in range(0, STEP_BYTES, width):
                entries = let(as_type(sources[source].load(step * STEP_BYTES + part, width), "int8"))
                nibble = splat(15, width, "int8")
                places, stored = (
                    let(entries & nibble),
                    as_type(as_type(entries, "uint16") >> splat(4, width // 2, "uint16"), "int8"),
                )
                if coding.zero_point:
                    zeros = splat(coding.zero_point, width, "int8")
                else:
                    own = arrays["zeros"].load(tile.place(span, stream) + part // 2, width // 2)
                    zeros = as_type(shuffle([own, own], [at // 2 for at in range(width)]), "int8")
                levels = let((stored & nibble) - zeros)
                for number, digits in enumerate(inputs):
                    window = shuffle([let(digits.load(column, WINDOW))] * (width // WINDOW), range(width))
                    total = totals[(source, number), part]
                    total.add(_pair_sums(levels, pick_bytes(cpu, window, places), cpu))
                    noted[(span + 1) * record + keys.index((source, number)) * SLAB + part // 2] = total.get()
    _scale_spans(tile, noted, record)


def _scale_spans(tile: Tile, noted: Pointer, record: int) -> None:
    lanes, count = tile.cpu.lanes, len(tile.rows)
    vectors = list(product(range(len(tile.streams)), range(0, SLAB, lanes)))
    together = max(tile.cpu.registers // 2 // count, 1)  # enough sums to hide their latency
    for own in (vectors[at : at + together] for at in range(0, len(vectors), together)):
        sums = [[Register(splat(0.0, lanes)) for _ in tile.rows] for _ in own]
        with loop(tile.format.coding.spans) as span:
            for (source, first), totals in zip(own, sums, strict=True):
                scales = tile.scales(span, tile.streams[source], first, lanes)
                for number, (row, total) in enumerate(zip(tile.rows, totals, strict=True)):
                    at = span * record + (source * count + number) * SLAB + first
                    exact = (noted.load(at + record, lanes) - noted.load(at, lanes)).astype(f"float32x{lanes}")
                    total.add(exact * (scales * splat(row.factors[2 * span], lanes)))
        for (source, first), totals in zip(own, sums, strict=True):
            place = tile.streams[source] * SLAB + first
            for row, total in zip(tile.rows, totals, strict=True):
                row.sums[place] = row.sums.load(place, lanes) + total.get()


def _pair_sums(levels: Expr, inputs: Expr, cpu: Cpu) -> Expr:
    """Of the products of signed bytes, as int16."""
    count = lanes_of(levels)
    if "asimd" in cpu.features:
        products = let(levels.astype(f"int16x{count}") * inputs.astype(f"int16x{count}"))
        return shuffle([products], range(0, count, 2)) + shuffle([products], range(1, count, 2))
    name = "llvm.x86.avx2.{}" if count == 32 else "llvm.x86.ssse3.{}.128"
    signed = tirx.call_llvm_pure_intrin(f"int8x{count}", name.format("psign.b"), inputs, levels)
    sizes = tirx.call_llvm_pure_intrin(f"int8x{count}", "llvm.abs", levels, tirx.const(False))
    return tirx.call_llvm_pure_intrin(f"int16x{count // 2}", name.format("pmadd.ub.sw"), sizes, signed)
