"""Sparse integer weights as a single array of 32-bit cells, read from front to back.

The inputs are cut into tiles whose activations stay in L1. Each tile gives its number of slices, and then for each:

- in 16 bits each, its length and its `height` rows
- for each step, a word for each row, and then in 16 bits each the words' offsets into the tile's activations

Rows are sorted by length, so little is padding. The first tile lists even the empty rows, so that it can set the sums
where the others add to them. A slice that is short of rows names its first one again, with words of zeros.
"""

import numpy as np

from sparsec.formats.integer.words import WORD, Words
from sparsec.formats.tiled import ranks

CELLS_PER_INPUT = 16  # of a panel of activations: a byte for each of 64 tokens


def slice_cells(height: int, offsets_per_word: int) -> tuple[int, int]:
    """The cells of a slice's head, and of each of its steps."""
    return -(-(1 + height) // 2), height + -(-height * offsets_per_word // 2)


def pack_cells(words: Words, shape: tuple[int, int], tile: int, height: int, every_row: bool = True) -> np.ndarray:
    rows, tiles = -(-shape[0] // height) * height, -(-shape[1] // tile)
    per_word = words.columns.shape[1]
    head, step = slice_cells(height, per_word)
    runs = words.columns[:, 0] // tile * rows + words.rows
    lengths = np.bincount(runs, minlength=tiles * rows).reshape(tiles, rows)
    by_length = np.argsort(-lengths, axis=1, kind="stable")
    slice_lengths = np.take_along_axis(lengths, by_length[:, ::height], axis=1)
    listed = slice_lengths > 0
    listed[0] |= every_row

    sizes = np.column_stack([np.ones(tiles, np.int64), listed * (head + step * slice_lengths)])
    starts = (np.cumsum(sizes) - sizes.ravel()).reshape(sizes.shape)
    cells = np.zeros(sizes.sum(), np.int32)
    halves = cells.view(np.uint16)
    cells[starts[:, 0]] = listed.sum(axis=1)
    members = by_length.reshape(tiles, -1, height)
    heads = np.concatenate([slice_lengths[..., None], np.where(members < shape[0], members, members[..., :1])], axis=2)
    halves[2 * starts[:, 1:][listed][:, None] + np.arange(1 + height)] = heads[listed]

    order = np.argsort(runs, kind="stable")
    runs = runs[order]
    turn = ranks(lengths.ravel())
    rank = np.argsort(by_length, axis=1).ravel()[runs]
    at, member = starts[runs // rows, 1 + rank // height] + head + step * turn, rank % height
    cells[at + member] = words.values.view(np.int32)[order, 0]
    places = (2 * (at + height) + member * per_word)[:, None] + np.arange(per_word)
    halves[places] = words.columns[order] % tile * CELLS_PER_INPUT
    return cells


def unpack_cells(cells: np.ndarray, shape: tuple[int, int], tile: int, height: int, per_word: int) -> np.ndarray:
    head, step = slice_cells(height, per_word)
    levels, at = np.zeros((shape[0], shape[1] + WORD), np.int32), 0
    for first in range(0, shape[1], tile):
        slices, at = int(cells[at]), at + 1
        for _ in range(slices):
            length, *rows = cells[at : at + head].view(np.uint16)[: 1 + height].tolist()
            steps = cells[at + head : at + head + length * step].reshape(length, step)
            values = steps[:, :height].copy().view(np.int8).reshape(length, height, WORD)
            offsets = steps[:, height:].copy().view(np.uint16)[:, : height * per_word].reshape(length, height, per_word)
            columns = first + offsets.astype(np.int64) // CELLS_PER_INPUT + np.arange(WORD // per_word)
            np.add.at(levels, (np.array(rows)[:, None], columns), values)
            at += head + length * step
    return levels[:, : shape[1]]
