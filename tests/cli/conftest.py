import json
from dataclasses import dataclass

import numpy as np
import onnx
import pytest

import sparsec
from sparsec.cli import main
from tests.graphs import Graph


@dataclass(frozen=True)
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out, parse_constant=pytest.fail)

    @property
    def prose(self):
        assert self.status == 0, self.err
        return " ".join(self.out.split())


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    for name, seed in (("model", 0), ("other", 1)):
        g = Graph(seed)
        x = g.op("Relu", g.linear(g.input("x", ["batch", 64]), 64, 128, name="up"))
        onnx.save(g.model(g.linear(x, 128, 16, 0, name="head")), folder / f"{name}.onnx")
    np.savez(folder / "in.npz", x=g.random(5, 64))
    sparsec.compile(folder / "model.onnx", verify=False).save(folder / "made.sparsec")
    return folder


@pytest.fixture
def cli(files, tmp_path, monkeypatch, capfd):
    """Runs a command line in an empty folder. "@name" stands for one of `files`."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        words = line.split() if isinstance(line, str) else line
        status = main([str(files / word[1:]) if word.startswith("@") else word for word in words])
        return Outcome(status, *capfd.readouterr())

    return run
