import csv
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import typer

import sparsec
from sparsec.cli.app import app
from tests.graphs import Graph, onnxruntime_outputs

COMMANDS = typer.main.get_command(app).commands


def test_compile_then_run_gives_onnxruntimes_answer(cli, files):
    compiled = cli("compile @model.onnx --report report.html --csv layers.csv")
    assert re.search(r"up 128x64 90% \w+ bias relu .* head 16x128 0% dense bias", compiled.prose)
    assert "match onnxruntime" in compiled.prose
    assert "verifying" in compiled.err
    assert [row["name"] for row in csv.DictReader(Path("layers.csv").read_text().splitlines())] == ["up", "head"]
    assert "<h1>model.onnx</h1>" in Path("report.html").read_text()

    assert "5x16" in cli("run model.sparsec --inputs @in.npz -o out.npz").prose
    (right,) = onnxruntime_outputs(onnx.load(files / "model.onnx"), dict(np.load(files / "in.npz")))
    (got,) = np.load("out.npz").values()
    np.testing.assert_allclose(got, right, atol=1e-5)


def test_flags_reach_the_compiler(cli):
    flags = "--input-shapes x:40x64 --format dense --layer-format u*=csr --no-fuse --no-verify --dump-ir ir"
    result = cli(f"compile @model.onnx -o fixed --json {flags}").json
    assert [(layer["format"], layer["fused"]) for layer in result["layers"]] == [("csr", []), ("dense", [])]
    assert result["verification"] is None
    assert sparsec.load("fixed").get_inputs()[0].shape == [40, 64]
    assert result["bytes"] == sum(file.stat().st_size for file in Path("fixed").iterdir())
    assert list(Path("ir").rglob("*.py"))


def test_verify_passes_only_the_modules_own_model(cli):
    assert cli("verify @model.onnx @made.sparsec --json").json["passed"]
    wrong = cli("verify @other.onnx @made.sparsec --inputs @in.npz")
    assert (wrong.status, wrong.out) == (1, "")
    assert "differs" in wrong.err
    assert '"passed": false' in cli("verify @other.onnx @made.sparsec --json").out


def test_an_output_may_be_named_as_numpys_own_argument(cli):
    g = Graph()
    g.op("Relu", g.input("x", [2]))
    g.nodes[0].output[0] = "file"
    sparsec.compile(g.model("file"), verify=False).save("relu")
    np.save("x.npy", np.float32([-1, 2]))
    assert cli("run relu --inputs x.npy -o result --json").json["outputs"][0]["name"] == "file"
    assert np.load("result")["file"].tolist() == [0, 2]


@pytest.mark.parametrize(
    ("line", "key", "phrase"),
    [
        ("analyze @model.onnx --formats --what-if 4x4@0.9", "predicted_speedup", "what if"),
        (
            "profile @model.onnx --seconds 0.01 --threads 1 --no-dense",
            "overhead",
            "real = theoretical / (1 + overhead)",
        ),
        ("benchmark @model.onnx @made.sparsec --seconds 0.01 --threads 1,2 --no-memory", "cases", "on 2 threads"),
        ("prune @model.onnx --sparsity 0.95 --include *", "drift", "retraining"),
        ("run @made.sparsec --inputs @in.npz", "outputs", "float32"),
    ],
)
def test_each_command_prints_plain_narrow_text_or_only_json(cli, line, key, phrase):
    text = cli(line)
    assert phrase in text.prose
    assert max(map(len, text.out.splitlines())) <= 80
    assert "\x1b" not in text.out + text.err
    assert cli(f"{line} --json").json[key] is not None


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_an_example_that_parses_and_the_manual_has_every_flag(cli, name):
    text = cli([name, "--help"]).out
    assert max(map(len, text.splitlines())) <= 80
    examples = re.findall(rf"^ +sparsec {name} (.*)", text.replace("\\\n", ""), re.MULTILINE)
    assert examples
    for example in examples:
        COMMANDS[name].make_context(name, shlex.split(example))
    manual = (Path(__file__).parents[2] / "docs" / "commands.md").read_text()
    flags = [flag for parameter in COMMANDS[name].params for flag in parameter.opts if flag.startswith("--")]
    assert [flag for flag in flags if not re.search(rf"{flag}(?![\w-])", manual)] == []


def test_run_loads_none_of_the_compiler(files):
    script = (
        "import sys; from sparsec.cli import main; main(); print({'tvm', 'onnx', 'onnxruntime'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", script, "run", files / "made.sparsec", "--inputs", files / "in.npz"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "5x16" in printed
    assert printed.endswith("set()\n")
