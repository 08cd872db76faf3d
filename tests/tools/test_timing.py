import gc
import itertools
from types import SimpleNamespace

import pytest

from sparsec.tools import timing


def test_calls_take_turns_and_warm_up_is_not_counted(monkeypatch):
    clock, order = SimpleNamespace(now=0.0), []
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def taking(name, seconds):
        def call():
            clock.now += seconds if name in order else 100
            order.append(name)

        return call

    result = timing.time_interleaved({"quick": taking("quick", 0.001), "slow": taking("slow", 0.3)}, seconds=4)
    assert (result["quick"].median, result["quick"].p99) == pytest.approx((0.001, 0.001))
    assert (result["slow"].p99, result["slow"].runs) == pytest.approx((0.3, 10))
    assert len(list(itertools.groupby(order))) == 2 + 2 * 10
    assert gc.isenabled()


def test_percentiles():
    assert timing.summarise(list(range(101))) == timing.Timing(median=50, p95=95, p99=99, fastest=0, runs=101)
