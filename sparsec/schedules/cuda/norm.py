"""A layer's norm, in the launch of its product.

A norm needs a token's whole row, which many blocks share. So the grid ends with more blocks, each of which waits for
the product of one panel of tokens and then normalises a few of them. Leaving that to the panel's last block would put
the whole panel on one multiprocessor.

A block's job is the ticket that it draws as it starts. Whoever waits has a later ticket than all the product's blocks,
which are therefore running or done, and never wait: no order of starting can deadlock. Each counter wraps to zero at
its last use, so a launch, or a graph's replay, finds them as the one before did.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from sparsec.epilogues import Norm
from sparsec.schedules import tir
from sparsec.schedules.cuda import device
from sparsec.schedules.cuda.access import BoundStep, Sink
from sparsec.schedules.cuda.chain import apply_chain
from sparsec.schedules.cuda.device import WARP, Array, blocks_of, call, split, wide
from sparsec.schedules.tir import Expr, Index

_UNNORMED_SLOT = 1
_FEW_TOKENS = 8  # in a panel: then the wait for one row is all the cost, and a whole block takes it


def with_norms(sink: Sink) -> Sink:
    """A sink that can also apply the norms among the steps."""
    first = next((i for i, bound in enumerate(sink.steps) if isinstance(bound.step, Norm)), None)
    if first is None:
        return sink
    assert sink.pixels is None
    unnormed = device.scratch(_UNNORMED_SLOT, wide(sink.tokens) * sink.outputs, "float32", exchanged=True)
    return _NormingSink(
        unnormed, sink.tokens, sink.outputs, sink.steps[:first], later=sink.steps[first:], result=sink.array
    )


@dataclass(frozen=True, kw_only=True)
class _NormingSink(Sink):
    later: Sequence[BoundStep]
    result: Array

    @contextmanager
    def launch(self, tile: int, bands: Index, threads: int) -> Iterator[tuple[Expr, Expr, Expr]]:
        lanes = threads if tile <= _FEW_TOKENS else WARP  # for each token
        together = threads // lanes
        assert tile % together == 0
        panels, parts = tir.let(blocks_of(self.tokens, tile)), tile // together
        counters = device.counters(wide(panels) + 1)  # each panel's arrivals, then the tickets
        with device.launch(wide(panels) * (bands + parts), threads) as (_, thread):
            ticket = _draw(counters.address(panels), panels * (bands + parts), thread)
            with tir.when(ticket < panels * bands):
                panel, band = split(ticket, bands)
                yield panel, band, thread
                device.barrier()
                with tir.when(thread == 0):
                    call("__threadfence")
                    call("sparsec_count", counters.address(panel), bands + parts)
            with tir.when(ticket >= panels * bands):
                part = tir.let(ticket - panels * bands)
                with tir.when(thread == 0):
                    arrivals = counters.address(split(part, parts)[0])
                    call("sparsec_await", arrivals, bands)
                    call("sparsec_count", arrivals, bands + parts)
                device.barrier()
                member, lane = split(thread, lanes)
                token = tir.let(part * together + (member if together > 1 else 0))
                with tir.when(token < self.tokens):
                    apply_chain(self.array, self.later, self.outputs, self.result, token, lane, lanes)


def _draw(counter: Expr, blocks: Expr, thread: Expr) -> Expr:
    drawn = device.shared(1, "int32")
    with tir.when(thread == 0):
        drawn[0] = device.result_of("int32", "sparsec_count", counter, blocks)
    device.barrier()
    return device.shuffle(drawn[0], 0)  # tells the compiler that a warp's lanes agree
