"""The dense product of bytes whose sums start in 16 bits. Those fill the registers, so the wide ones stay in L1."""

from dataclasses import replace

from sparsec.formats.dense_runs import DenseRuns
from sparsec.formats.words import WORD
from sparsec.schedules.cpu.integer.dot import as_type
from sparsec.schedules.cpu.panels import PANEL, register_groups
from sparsec.schedules.cpu.products import stream
from sparsec.schedules.cpu.products.operands import Operands
from sparsec.schedules.cpu.products.tile import most_vectors
from sparsec.schedules.tir import (
    Expr,
    Pointer,
    Register,
    ceil_div,
    index,
    let,
    loop,
    prefetch,
    smaller,
    splat,
    view,
    when,
)

_BYTES_AHEAD = 3072  # a narrow panel reads them as fast as memory gives them


def multiply(format: DenseRuns, on: Operands) -> None:
    (rest, groups, words), height, lanes = on.arrays, format.height, on.cpu.lanes
    cursor, columns = Register(index(0)), let(ceil_div(on.columns, WORD) * WORD)
    with loop(0, columns, format.tile) as start:
        depth = let(ceil_div(smaller(columns - start, format.tile), WORD))
        with loop(ceil_div(on.rows, height)) as group:
            entry, first = groups + group * (1 + 2 * height), let(cursor.get())
            run, *rows = (let(index(entry[at])) for at in range(1 + height))
            with when(start == 0):
                for member in reversed(range(height)):  # of a row that is named twice, the first place counts
                    on.y[rows[member] * PANEL] = splat(entry[1 + height + member], on.width)
            for token, vectors in register_groups(
                on.vectors, most_vectors(on.cpu, height, height, on.encoding.spare), lanes
            ):
                cursor.set(first)
                x, homes = on.x + (start * on.stride + token), [on.y + (row * PANEL + token) for row in rows]
                _multiply_runs(on, x, homes, vectors, words, cursor, depth, run)
    stream.multiply(format.rest, replace(on, arrays=[rest]))


def _multiply_runs(
    on: Operands,
    x: Pointer,
    homes: list[Pointer],
    vectors: int,
    words: Pointer,
    cursor: Register,
    depth: Expr,
    run: Expr,
) -> None:
    encoding, cpu, step = on.encoding, on.cpu, WORD * len(homes)
    places = range(0, vectors * cpu.lanes, cpu.lanes)
    with loop(0, depth, run) as first:
        stored, length = view(words + let(cursor.get())), let(smaller(run, depth - first))
        offsets = [let(as_type(encoding.weights(stored + at, cpu), "int16")) for at in range(0, step, WORD)]
        sums = [[Register(offset) for _ in places] for offset in offsets]
        with loop(length) as word:
            prefetch(stored + (word * step + _BYTES_AHEAD))
            inputs = [let(x.load((first + word) * WORD * on.stride + place, cpu.lanes)) for place in places]
            for row, own in enumerate(sums):
                weights = let(encoding.weights(stored + ((word + 1) * step + row * WORD), cpu))
                for total, vector in zip(own, inputs, strict=True):
                    total.set(encoding.multiply_add(total.get(), vector, weights, cpu))
        for home, own in zip(homes, sums, strict=True):
            for place, total in zip(places, own, strict=True):
                home[place] = encoding.carry(home.load(place, cpu.lanes), total.get(), cpu)
        cursor.add((length + 1) * step)
