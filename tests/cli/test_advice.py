import re
import shlex

import onnx
import pytest

from tests.graphs import Graph
from tests.quantised_graphs import QuantisedGraph


def plain(*sparsities, rows=128, noise=0.0, long_row=False):
    g = Graph()
    x = g.input("x", [rows, 128])
    for number, sparsity in enumerate(sparsities):
        weight = g.weight(128, 128, sparsity) + g.random(128, 128, scale=noise)
        weight[:, 0] += long_row
        x = g.op("Tanh", g.op("MatMul", x, weight, name=f"-it's [{number}]"))
    return g.model(x)


def quantised(*sparsities):
    g = QuantisedGraph()
    x = g.input("x", [128, 128])
    for sparsity in sparsities:
        x = g.dynamic_linear(x, 128, 128, sparsity=sparsity)
    return g.model(x)


CASES = {
    "dense": (plain(0, 0), {"prune", "analyze"}),
    "tiny": (plain(0.8, 0.8, 0.8, noise=1e-7), {"prune"}),
    "light": (plain(0.3, 0.3), {"analyze"}),
    "one dense": (plain(0.95, 0, 0.95), {"prune", "benchmark", "profile"}),
    "one row": (plain(0.9, rows=1), {"compile"}),
    "uneven": (plain(0.97, long_row=True), {"prune"}),
    "quantised": (quantised(0, 0), set()),
    "quantised, light": (quantised(0.3, 0.3), set()),
    "quantised, one dense": (quantised(0.95, 0), set()),
}


def test_every_command_in_the_advice_runs(cli, tmp_path):
    timed = set()
    for name, (model, expected) in CASES.items():
        onnx.save(model, path := tmp_path / f"{name}.onnx")
        advice = " ".join(cli(["analyze", str(path), "--json"]).json["advice"])
        commands = [shlex.split(command) for command in re.findall("`(.*?)`", advice)]
        assert expected <= {words[1] for words in commands}, advice
        for program, command, *arguments in commands:
            if command not in timed:
                assert (program, cli([command, *arguments]).status) == ("sparsec", 0), (command, arguments)
            timed |= {command} & {"benchmark", "profile"}  # they are slow, and have no flags


def test_the_advised_include_prunes_the_dense_layer_and_no_other(cli, tmp_path):
    onnx.save(plain(0.95, 0, 0.5), "model.onnx")
    command = re.search("`(sparsec prune .*?)`", " ".join(cli("analyze model.onnx --json").json["advice"]))[1]
    layers = cli([*shlex.split(command)[1:], "--json"]).json["layers"]
    assert [layer["sparsity"] for layer in layers] == pytest.approx([0.95, 0.8, 0.5], abs=0.02)
