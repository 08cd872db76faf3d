"""Records that sparsec 0.1.0 wrote for `layers()`. They are never regenerated."""

import json
import shutil
from pathlib import Path

from sparsec import compiler
from sparsec.options import Options
from tests.images import conv
from tests.quantised_graphs import QuantisedGraph

STORED = Path(__file__).with_name("stored")
OPTIONS = {"arch": "x86-64-v3", "threads": 2, "tune": True}


def layers():
    """On panels, on one token, a dense and a sparse convolution, and one in integers."""
    g = QuantisedGraph()
    results = [g.linear(g.input(f"x{tokens}", [tokens, 256]), 256, 256) for tokens in (64, 1)]
    results += [conv(g, g.input(f"image{n}", [1, 32, 14, 14]), 32, 32, 3, zeros) for n, zeros in enumerate((0, 0.9))]
    results.append(g.qdq_linear(g.rounded(g.input("levels", [64, 128]), 0.03, 120), 128, 96))
    return g.model(*results)


def test_the_first_releases_records_choose_the_formats_that_they_measured(tmp_path, monkeypatch):
    shutil.copytree(STORED, tmp_path / "tuning")
    monkeypatch.setattr("sparsec.tuner.records.cache_root", lambda: tmp_path)
    monkeypatch.setattr("sparsec.tuner.machines._processor_name", lambda _: "a processor")
    monkeypatch.setattr("sparsec.tuner.machines.ThisMachine.can_run", lambda *_: True)
    planned = compiler.plan(layers(), Options(**OPTIONS, tune_budget=1e-9)).layers
    fastest = [min(json.loads(path.read_text())["seconds"].values()) for path in STORED.iterdir()]
    chosen = [next(each.seconds for each in layer.candidates if each.format == layer.format) for layer in planned]
    assert sorted(chosen) == sorted(fastest)
