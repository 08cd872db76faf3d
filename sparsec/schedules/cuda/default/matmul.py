"""The batched product of two fp32 activations: a block for 64 by 64 results, and a thread for 4 by 4 of them."""

from math import prod

from tvm import tirx

from sparsec.schedules import tir
from sparsec.schedules.cpu.default.work import unravel
from sparsec.schedules.cuda import device
from sparsec.schedules.cuda.device import blocks_of, split, unrolled, wide

_SIDE, _DEPTH, _OWN = 64, 16, 4
_THREADS = (_SIDE // _OWN) ** 2
_PITCH = _SIDE + 4


@tir.kernel("matmul")
def matmul(f: tir.Function, batch_rank: int) -> None:
    """Takes a and b, then each batch axis's extent and its strides in a and in b, then rows, depth and columns."""
    a, b = f.pointer("a"), f.pointer("b")
    axes = [(f.integer("extent"), f.integer("a_stride"), f.integer("b_stride")) for _ in range(batch_rank)]
    rows, depth, columns, y = f.integer("rows"), f.integer("depth"), f.integer("columns"), f.pointer("y")
    extents = [extent for extent, _, _ in axes]
    grid = [tir.let(prod(extents)), tir.let(blocks_of(rows, _SIDE)), tir.let(blocks_of(columns, _SIDE))]
    with device.launch(prod(grid), _THREADS) as (block, thread):
        lefts, rights = device.shared(_DEPTH * _PITCH), device.shared(_DEPTH * _PITCH)
        batch, band, strip = unravel(wide(block), grid)
        position = unravel(batch, extents)
        left = a + tir.let(sum(at * axis[1] for at, axis in zip(position, axes, strict=True)))
        right = b + tir.let(sum(at * axis[2] for at, axis in zip(position, axes, strict=True)))
        top, first = tir.let(band * _SIDE), tir.let(strip * _SIDE)
        down, across = split(thread, _SIDE // _OWN)
        sums = device.zeros(_OWN * _OWN)
        with tir.loop(0, depth, _DEPTH) as start:
            with device.shared_out(_SIDE * _DEPTH, thread, _THREADS) as item:
                (row, k), (step, column) = split(item, _DEPTH), split(item, _SIDE)
                inside = tirx.all(top + row < rows, start + k < depth)
                lefts[k * _PITCH + row] = device.guarded(inside, lambda: left[(top + row) * depth + start + k])
                inside = tirx.all(start + step < depth, first + column < columns)
                at = (start + step) * columns + first + column
                rights[step * _PITCH + column] = device.guarded(inside, lambda: right[at])
            device.barrier()
            with unrolled(_DEPTH) as k:
                factors = rights.load(k * _PITCH + across * _OWN, _OWN)
                for i, value in enumerate(lefts.load(k * _PITCH + down * _OWN, _OWN)):
                    for j, factor in enumerate(factors):
                        sums[i * _OWN + j] += value * factor
            device.barrier()
        with unrolled(_OWN) as i, unrolled(_OWN) as j:
            row, column = tir.let(top + down * _OWN + i), tir.let(first + across * _OWN + j)
            with tir.when(tirx.all(row < rows, column < columns)):
                y[(batch * rows + row) * columns + column] = sums[i * _OWN + j]
