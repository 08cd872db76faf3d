"""Attention for one chunk of queries, which are the vector lanes."""

from tvm import tirx

from sparsec.hardware import Cpu
from sparsec.ops.attention import Attention
from sparsec.schedules.cpu.attention.mask import Tile
from sparsec.schedules.cpu.attention.operands import Strided
from sparsec.schedules.cpu.attention.pairs import pair_rows
from sparsec.schedules.cpu.attention.products import chunk_width, scores_routine, values_routine
from sparsec.schedules.cpu.attention.roundings import round_scores
from sparsec.schedules.cpu.attention.softmax import cap_routine, exponentials_routine, mask_routine
from sparsec.schedules.tir import Expr, Pointer, ceil_div, either, invoke, let, loop, scratch, splat, when

_BLOCK_VALUES = 4096  # so many, with their weights, stay in the L1 cache while the register tiles pass over them


def attend_chunk(
    spec: Attention,
    cpu: Cpu,
    query: Pointer,
    key: Strided,
    value: Strided,
    tile: Tile,
    count: Expr,
    scores: Pointer,
    result: Pointer,
) -> None:
    """The query and the result are [feature][chunk]. The scores have a row for each key that the tile shows."""
    chunk, width = chunk_width(cpu), let(ceil_div(count, cpu.lanes) * cpu.lanes)
    factors, ones = scratch(chunk), scratch(chunk)
    ones[0] = splat(1.0, chunk)
    _weigh(spec, cpu, query, key, tile, width, scores, factors)
    round_scores(spec.grids.weights, scores, factors, tile.keys, width, cpu)

    size, routine = spec.value.size, values_routine(spec.value.size, value.known_strides, value.paired, cpu)
    with when(tile.keys < 1), loop(size) as feature:
        result[feature * chunk] = splat(0.0, chunk)
    longest = 0 if value.known_strides[0] == 1 else max(_BLOCK_VALUES // size, 16)  # by feature, they are read in order
    with tile.runs() as (first, length, before), value.pieces(first, length, longest) as (where, done, keys):
        start = let(before + done)
        if value.paired:
            pair_rows(scores + start * width, keys, width, width, cpu)

        def multiply(by: Pointer) -> None:
            invoke(routine, *where, scores + start * width, by, result, start, keys, width)

        either(
            start + keys < tile.keys, lambda: multiply(ones), lambda: multiply(ones if spec.grids.weights else factors)
        )
    if spec.zero_nan:
        with loop(count) as lane, when(tirx.isnan(factors[lane])), loop(size) as feature:
            result[feature * chunk + lane] = splat(0.0, 1)


def _weigh(
    spec: Attention, cpu: Cpu, query: Pointer, key: Strided, tile: Tile, width: Expr, scores: Pointer, factors: Pointer
) -> None:
    """Leaves weights in the scores, and what each query's must be multiplied by in the factors."""
    chunk, grids = chunk_width(cpu), spec.grids
    largest, mask = scratch(chunk), tile.values or query
    largest[0] = splat(float("-inf"), chunk)
    in_one_pass = not (spec.cap or grids.scores or grids.masked)
    routine = scores_routine(spec.key.size, spec.scale, key.known_strides, key.paired, cpu)
    if key.paired:
        pair_rows(query, spec.key.size, width, chunk, cpu)
    with tile.runs() as (first, length, before), key.pieces(first, length, 0) as (where, done, keys):
        added = (mask + (before + done) * chunk, tile.adds if in_one_pass else 0)
        invoke(routine, *where, query, *added, scores + (before + done) * width, largest, keys, width)
    if not in_one_pass:
        if spec.cap:
            invoke(cap_routine(spec.cap, cpu), scores, tile.keys * width)
        round_scores(grids.scores, scores, None, tile.keys, width, cpu)
        invoke(mask_routine(spec.masked, cpu), scores, mask, largest, tile.keys, width)
    if grids.masked:
        round_scores(grids.masked, scores, None, tile.keys, width, cpu)
        invoke(mask_routine(False, cpu), scores, mask, largest, tile.keys, width)
    invoke(exponentials_routine(cpu), scores, largest, factors, tile.keys, width)
