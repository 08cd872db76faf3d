"""Work out which tokens of a padded batch must be computed."""

from tvm import tirx
from tvm.script.ir_builder import tirx as T

from sparsec.schedules.cpu.default.work import spread
from sparsec.schedules.tir import (
    Expr,
    Function,
    Pointer,
    Register,
    index,
    kernel,
    let,
    loop,
    remainder,
    scratch,
    smaller,
    splat,
    when,
)

HIDDEN = 9000.0  # a key is hidden by a mask value this far below its query's highest. Older exports write -10000
_LANES = 8


@kernel("keep_tokens")
def keep_tokens(f: Function, mask_count: int) -> None:
    """(batch, length, wanted, *masks, slots, rows, offsets, count): the wanted tokens, and all that those can see.

    Each mask comes with the sizes of its first three axes. `slots` has each token's place among the kept ones, `rows`
    each kept one's place in the batch, and `offsets` each sequence's first slot. Unless the batch is empty, some token
    is kept, so every slot is valid.
    """
    batch, length, wanted = f.integer("batch"), f.integer("length"), f.pointer("wanted")
    masks = [(f.pointer("mask"), [f.integer("size") for _ in range(3)]) for _ in range(mask_count)]
    slots, rows, offsets, count = f.pointers("slots", "rows", "offsets", "count", dtype="int64")
    with spread(batch, batch * length * length) as sequence:
        kept, followed = scratch(length + 1), slots + let(sequence * length)
        with loop(length) as token:
            kept[token], followed[token] = wanted[sequence * length + token], index(0)
        # Each kept token is followed once, to the keys that it sees.
        done, before = Register(index(0)), Register(index(-1))
        with T.While(done.get() > before.get()):
            before.set(done.get())
            with loop(length) as token, when(tirx.And(kept[token] > splat(0.0, 1), followed[token] < 1)):
                for mask, (sequences, heads, queries) in masks:
                    with when(tirx.Or(queries > 1, done.get() < 1)), loop(heads) as head:
                        matrix = smaller(sequence, sequences - 1) * heads + head
                        _keep_seen(mask + let((matrix * queries + smaller(token, queries - 1)) * length), kept, length)
                followed[token] = index(1)
                done.add(index(1))
    _number(batch, length, slots, rows, offsets)
    count[0] = offsets[batch]


def _keep_seen(row: Pointer, kept: Pointer, length: Expr) -> None:
    """The comparison lets a NaN, or a row of -inf, be seen."""
    whole = let(length - remainder(length, _LANES))
    vector, highest = Register(splat(float("-inf"), _LANES)), Register(splat(float("-inf"), 1))
    with loop(0, whole, _LANES) as key:
        vector.set(tirx.max(row.load(key, _LANES), vector.get()))
    for lane in range(_LANES):
        highest.set(tirx.max(tirx.Shuffle([vector.get()], [lane]), highest.get()))
    with loop(whole, length) as key:
        highest.set(tirx.max(row[key], highest.get()))
    top = let(highest.get())
    for first, end, lanes in ((0, whole, _LANES), (whole, length, 1)):
        with loop(first, end, lanes) as key:
            hidden = splat(top, lanes) - row.load(key, lanes) > splat(HIDDEN, lanes)
            kept[key] = tirx.Select(hidden, kept.load(key, lanes), splat(1.0, lanes))


def _number(batch: Expr, length: Expr, slots: Pointer, rows: Pointer, offsets: Pointer) -> None:
    """`slots` comes with a one for each kept token."""
    count = Register(index(0))
    with loop(batch) as sequence:
        offsets[sequence] = count.get()
        with loop(sequence * length, (sequence + 1) * length) as token:
            is_last_chance = tirx.And(token + 1 >= batch * length, count.get() < 1)
            is_kept = let(tirx.Select(is_last_chance, index(1), slots[token]))
            slots[token], rows[count.get()] = count.get() * is_kept, token
            count.add(is_kept)
    offsets[batch] = count.get()
