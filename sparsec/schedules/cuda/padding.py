"""Work out which tokens of a padded batch must be computed. The arguments and results are those of the CPU's kernel."""

from collections.abc import Sequence
from math import inf
from typing import NamedTuple

from tvm import tirx
from tvm.script.ir_builder import tirx as T

from sparsec.schedules import tir
from sparsec.schedules.cpu.padding import HIDDEN
from sparsec.schedules.cuda import device
from sparsec.schedules.cuda.device import EXCHANGED, WARP, Array, real, split, wide
from sparsec.schedules.tir import Expr, index

_THREADS = 256


class _Mask(NamedTuple):
    values: Array
    sequences: Expr
    heads: Expr
    queries: Expr
    first_top: Expr  # the rows of the masks before it

    @property
    def end_top(self) -> Expr:
        return tir.let(self.first_top + self.sequences * self.heads * self.queries)


@tir.kernel("keep_tokens")
def keep_tokens(f: tir.Function, mask_count: int) -> None:
    batch, length, wanted = f.integer("batch"), f.integer("length"), device.argument(f, "wanted")
    masks: list[_Mask] = []
    for _ in range(mask_count):
        values, sizes = device.argument(f, "mask"), [f.integer("size") for _ in range(3)]
        masks.append(_Mask(values, sizes[0], sizes[1], sizes[2], masks[-1].end_top if masks else index(0)))
    slots, rows, offsets, count = (
        device.argument(f, f"{EXCHANGED}_{name}", "int64") for name in ("slots", "rows", "offsets", "count")
    )
    tops, counts = device.scratch(0, masks[-1].end_top, "float32"), device.scratch(1, batch, "float32")
    for mask in masks:
        _find_tops(mask, length, tops)
    with device.launch(batch, _THREADS) as (sequence, thread):
        _follow(masks, tops, wanted, (slots, rows), counts, wide(sequence), length, thread)
    with device.launch(tirx.max(batch, index(1)), WARP) as (sequence, lane):
        _number(counts, (slots, rows, offsets, count), wide(sequence), batch, length, lane)


def _find_tops(mask: _Mask, length: Expr, tops: Array) -> None:
    """A warp for each row."""
    count = tir.let(mask.end_top - mask.first_top)
    with device.each(count * WARP) as item:
        (row, lane), top = split(item, WARP), device.holding([real(-inf)])
        with tir.loop(lane, length, WARP) as key:
            top[0] = tirx.max(top[0], mask.values[row * length + key])
        highest = device.across_lanes(top[0], WARP, tirx.max)
        with tir.when(lane < 1):
            tops[mask.first_top + row] = highest


def _follow(
    masks: Sequence[_Mask],
    tops: Array,
    wanted: Array,
    flags: tuple[Array, Array],
    counts: Array,
    sequence: Expr,
    length: Expr,
    thread: Expr,
) -> None:
    """Leaves a one in the first array for each kept token. Each round adds the keys that the kept ones can see."""
    (kept, following), first = flags, tir.let(sequence * length)
    before, total = device.holding([real(-1)]), device.zeros(1)
    with tir.loop(thread, length, _THREADS) as token:
        following[first + token] = (wanted[first + token] > real(0)).astype("int64")
    with T.While(tirx.NE(total[0], before[0])):
        own = device.zeros(1)
        with tir.loop(thread, length, _THREADS) as token:
            kept[first + token] = following[first + token]
            own[0] += following[first + token].astype("float32")
        before[0], total[0] = total[0], device.across_threads(own[0], thread, _THREADS)
        with tir.loop(thread, length, _THREADS) as key, tir.when(tirx.all(total[0] > real(0), kept[first + key] < 1)):
            seen = device.holding([index(0)])
            for mask in masks:
                with tir.loop(mask.heads) as head, tir.loop(mask.queries) as query:
                    row = tir.let((tirx.min(sequence, mask.sequences - 1) * mask.heads + head) * mask.queries + query)
                    hidden = tops[mask.first_top + row] - mask.values[row * length + key] > real(HIDDEN)
                    looks = tirx.any(mask.queries < 2, kept[first + query] > 0)
                    seen[0] = tirx.Select(tirx.all(looks, tirx.Not(hidden)), index(1), seen[0])
            following[first + key] = seen[0]
        device.barrier()
    with tir.when(thread == 0):
        counts[sequence] = total[0]


def _number(counts: Array, results: Sequence[Array], sequence: Expr, batch: Expr, length: Expr, lane: Expr) -> None:
    """A warp for each sequence. If no token at all is kept, the batch's last one is."""
    (slots, rows, offsets, count), own = results, device.holding([index(0), index(0)])
    with tir.loop(lane, batch, WARP) as other:
        own[0] += tirx.Select(other < sequence, counts[other].astype("int64"), index(0))
        own[1] += counts[other].astype("int64")
    place, none_kept = device.holding([device.across_lanes(own[0], WARP)]), device.across_lanes(own[1], WARP) < 1
    with tir.when(tirx.all(lane == 0, sequence < batch)):
        offsets[sequence] = place[0]
    with tir.loop(0, tirx.Select(sequence < batch, length, index(0)), WARP) as done:
        token, is_kept = tir.let(sequence * length + done + wide(lane)), device.holding([index(0)])
        with tir.when(done + wide(lane) < length):
            is_kept[0] = tirx.Select(tirx.all(none_kept, token + 1 >= batch * length), index(1), slots[token])
        end = tir.let(place[0] + device.scan_lanes(tir.let(is_kept[0]), lane))
        with tir.when(done + wide(lane) < length):
            slots[token] = (end - 1) * is_kept[0]
        with tir.when(is_kept[0] > 0):
            rows[end - 1] = token
        place[0] = device.shuffle(end, WARP - 1)
    with tir.when(tirx.all(lane == 0, sequence + 1 >= batch)):
        offsets[batch], count[0] = place[0], place[0]
