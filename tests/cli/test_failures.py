import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import sparsec
from sparsec import progress
from sparsec.cli.flags import parse_shapes
from sparsec.passes.select import detect_sparsity


@pytest.mark.parametrize(
    ("line", "word"),
    [
        ("compile absent.onnx", "absent.onnx"),
        ("compile @in.npz", "in.npz"),
        ("compile @model.onnx -o @model.onnx", "is a file"),
        ("compile @model.onnx --report @model.onnx", "never overwritten"),
        ("compile @model.onnx --report nowhere/r.html", "no folder"),
        ("compile @model.onnx --input-shapes x=1,64", "cannot read"),
        ("compile @model.onnx --input-shapes y:1x64", "'y'"),
        ("compile @model.onnx --format cssr", "cssr"),
        ("compile @model.onnx --layer-format dense", "GLOB=FORMAT"),
        ("compile @model.onnx --arch z80", "z80"),
        ("compile @model.onnx --threads 0", "threads"),
        ("compile @model.onnx --tune-budget 5", "without --tune"),
        ("run @made.sparsec", "x (float32, batchx64)"),
        ("run @model.onnx --inputs @in.npz", "sparsec compile"),
        ("run @made.sparsec --inputs @in.npz -o @in.npz", "never overwritten"),
        ("run @made.sparsec --inputs @in.npz -o @made.sparsec/weights.bin", "never overwritten"),
        ("verify @model.onnx absent", "absent"),
        ("analyze @model.onnx --what-if more", "write 0.9"),
        ("analyze @model.onnx --what-if 1.5", "1.5"),
        ("analyze @model.onnx --report same --csv same", "same name"),
        ("profile @model.onnx --seconds nan", "seconds"),
        ("benchmark @model.onnx --threads two", "1,2,4"),
        ("benchmark @model.onnx @made.sparsec --format csr", "compiled already"),
        ("benchmark @model.onnx @made.sparsec --input-shapes y:1x64", "'y'"),
        ("benchmark @model.onnx @made.sparsec --input-shapes x:1x65", "65"),
        ("benchmark @other.onnx @made.sparsec", "differs"),
        ("prune @model.onnx --sparsity 1.5", "1.5"),
        ("prune @model.onnx --pattern 5:4", "less than M"),
        ("prune @model.onnx --sparsity 0.9 --include upp", "did you mean 'up'"),
        ("prune @model.onnx --sparsity 0.9 -o @model.onnx", "never overwritten"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(cli, line, word):
    outcome = cli(f"{line} --json")
    (message,) = [said for said in outcome.err.splitlines() if not said.endswith(" ...")]
    assert message.startswith("error: ")
    assert word in message
    assert "bug" not in message
    assert outcome.status in (1, 2)
    assert outcome.out == ""
    assert not list(Path().iterdir())


def test_only_debug_shows_a_traceback(cli):
    assert "Traceback" in cli("compile absent.onnx --debug").err
    assert "Traceback" in cli("--debug compile absent.onnx").err
    unknown = cli("compile @model.onnx --formatt csr")
    assert (unknown.status, "Traceback" in unknown.err, "--format" in unknown.err) == (2, False, True)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize(
    ("line", "stage"),
    [
        ("compile @model.onnx --report report.html", "lowering"),
        ("prune @model.onnx --sparsity 0.9 --include *", "comparing the outputs"),
    ],
)
def test_an_interruption_leaves_nothing(cli, monkeypatch, line, stage, number):
    monkeypatch.setattr(progress, "report", lambda now, *_: now == stage and signal.raise_signal(number))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    try:
        outcome = cli(line)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert (outcome.status, "Traceback" in outcome.err) == (130, False)
    assert not list(Path().iterdir())


def test_an_interruption_inside_a_pass_is_not_blamed_on_the_pass(cli, monkeypatch):
    monkeypatch.setattr(detect_sparsity, "find_pattern", lambda *_: signal.raise_signal(signal.SIGTERM))
    outcome = cli("analyze @model.onnx")
    assert (outcome.status, "error" in outcome.err) == (130, False)


def test_a_closed_pipe_ends_quietly(files):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "sparsec.cli", "run", files / "made.sparsec", "--inputs", files / "in.npz"]
    try:
        assert subprocess.run(command, stdout=writer, stderr=subprocess.PIPE).stderr == b""
    finally:
        os.close(writer)


def test_names_of_inputs_may_hold_colons_and_commas():
    assert parse_shapes(["a:0:1x2, b,c:3", "d:0X4"]) == {"a:0": (1, 2), "b,c": (3,), "d": (0, 4)}
    with pytest.raises(sparsec.OptionError, match="twice"):
        parse_shapes(["a:1,a:2"])
