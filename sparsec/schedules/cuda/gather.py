"""Copy a product's input into the type and layout that its kernel reads. For a convolution this is im2col."""

from collections.abc import Callable

import numpy as np
from tvm import tirx

from sparsec.schedules import tir
from sparsec.schedules.cuda import device
from sparsec.schedules.cuda.access import Source
from sparsec.schedules.cuda.device import Array, blocks_of, split, wide
from sparsec.schedules.tir import Expr, Index

_SIDE = 32
_THREADS = 256
_SLOT = 0


def as_rows(source: Source, dtype: np.dtype, stride: int) -> Array:
    """[token][stride], filled up with zeros. An input that is already so is not copied."""
    if source.window is None and source.inputs == stride and source.array.dtype == device.stored(dtype):
        return source.array
    rows = device.scratch(_SLOT, wide(source.tokens) * stride, dtype)
    _gather(source, rows, source.tokens, stride, lambda token, column: wide(token) * stride + column, False)
    return rows


def as_panels(source: Source, dtype: np.dtype, width: int) -> Array:
    """[panel][input][token of the panel]. Each panel ends with one more input, which is zero."""
    tokens, columns = tir.let(blocks_of(source.tokens, width) * width), source.inputs + 1
    panels = device.scratch(_SLOT, wide(tokens) * columns, dtype)

    def place(token: Expr, column: Expr) -> Expr:
        panel, lane = split(token, width)
        return (wide(panel) * columns + column) * width + lane

    _gather(source, panels, tokens, columns, place, True)
    return panels


def _gather(
    source: Source, target: Array, tokens: Index, columns: int, place: Callable[[Expr, Expr], Expr], by_token: bool
) -> None:
    """Squares pass through shared memory, so that both the reads and the writes are coalesced."""
    across = blocks_of(columns, _SIDE)
    with device.launch(blocks_of(tokens, _SIDE) * across, _THREADS) as (block, thread):
        square = device.shared(_SIDE * (_SIDE + 1))
        down, along = split(block, across)

        def position(item: Expr, tokens_adjacent: bool) -> tuple[Expr, Expr, Expr]:
            token, column = split(item, _SIDE)[:: -1 if tokens_adjacent else 1]
            return tir.let(down * _SIDE + token), tir.let(along * _SIDE + column), token * (_SIDE + 1) + column

        with device.shared_out(_SIDE * _SIDE, thread, _THREADS) as item:
            token, column, cell = position(item, source.window is not None)
            square[cell] = source.read(token, column)
        device.barrier()
        with device.shared_out(_SIDE * _SIDE, thread, _THREADS) as item:
            token, column, cell = position(item, by_token)
            with tir.when(tirx.all(token < tokens, column < columns)):
                target.store_floats(place(token, column), [square[cell]])
