"""The README and the manual: their snippets run, and their links lead somewhere."""

import pkgutil
import re
import runpy
import shlex
import tomllib
from pathlib import Path

import numpy as np
import onnx
import pytest

from sparsec.cli import main
from tests.graphs import Graph

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("*/README.md")), *sorted(ROOT.glob("docs/*.md"))]
PAGES = [page for page in PAGES if not page.parent.name.startswith(".")]

pytestmark = pytest.mark.filterwarnings("ignore:the times vary")


def snippets(page):
    return re.findall(r"^```(sh|bash|python)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def command_lines(code):
    return [words for line in code.replace("\\\n", "").splitlines() if (words := shlex.split(line, comments=True))]


class Letters:
    """In place of the download of a tokenizer."""

    model_max_length, pad_token = 512, "_"

    def __call__(self, texts, **_):
        ids = np.array([list(text.encode()) for text in texts])
        return {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}


@pytest.fixture
def new_user(tmp_path, monkeypatch):
    """A folder with a dense encoder that has MiniLM's inputs, in place of the download, and inputs for it."""
    g = Graph()
    names = ["input_ids", "attention_mask", "token_type_ids"]
    ids, mask, types = (g.input(name, ["batch", "sequence"], "int64") for name in names)
    x = g.op("Add", g.op("Gather", g.random(30522, 16), ids), g.op("Gather", g.random(2, 16), types))
    x = g.op("Mul", x, g.op("Unsqueeze", g.op("Cast", mask, to=onnx.TensorProto.FLOAT), [-1]))
    for inputs, outputs in ((16, 64), (64, 64), (64, 16)):
        x = g.op("Relu", g.linear(x, inputs, outputs, 0))
    onnx.save(g.model(x), tmp_path / "model.onnx")
    np.savez(tmp_path / "in.npz", **dict.fromkeys(names, np.ones((1, 128), np.int64)))
    (tmp_path / "sentences.txt").write_text("\n".join(f"sentence number {number}" for number in range(100)))
    monkeypatch.setattr("sparsec.tools.compression.files._pretrained", lambda *_: Letters())
    monkeypatch.setattr("sparsec.tools.compression.strategies._MOST_REFITS", 0)
    (tmp_path / "models").symlink_to(ROOT / "models")
    monkeypatch.chdir(tmp_path)


def follow(page):
    """Run its Python, and its sparsec commands, in order. Returns the Python's variables."""
    variables, ran = {}, 0
    for language, code in snippets(page):
        if language == "python":
            exec(compile(code, str(page), "exec"), variables)
            ran += 1
            continue
        for program, *arguments in command_lines(code):
            if program == "sparsec":
                brief = ["--seconds", "0.05"] if arguments[0] in ("benchmark", "profile") else []
                brief += ["--no-distil"] * (arguments[0] == "compress")
                assert main(arguments + brief) == 0, arguments
                ran += 1
    assert ran
    return variables


@pytest.mark.parametrize(
    "page", ["README.md", "docs/getting-started.md", "docs/api.md", "docs/commands.md", "docs/slow-models.md"]
)
def test_the_snippets_run(new_user, page):
    follow(ROOT / page)


@pytest.mark.ml
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_pruning_guide_gives_a_sparse_and_accurate_module(new_user):
    Path("samples.npz").symlink_to("in.npz")
    variables = follow(ROOT / "docs/pruning.md")
    assert [round(layer.sparsity, 2) for layer in variables["module"].layers] == [0.9, 0.9, 0]
    assert variables["accuracy"] > 0.85


def test_the_demo_keeps_its_accuracy_in_a_fraction_of_the_bytes(monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "models/digits")
    monkeypatch.setattr("sparsec.tools.compression.strategies._MOST_REFITS", 1)
    runpy.run_path(str(ROOT / "models/digits/demo.py"), run_name="__main__")
    rows = re.findall(r"^(?:onnxruntime|sparsec), \w+ +([\d.]+)% .* ([\d,]+) kB", capsys.readouterr().out, re.MULTILINE)
    (theirs, file), (ours, module) = ([float(figure.replace(",", "")) for figure in row] for row in rows)
    assert theirs > 95 and ours >= 0.98 * theirs
    assert module < file / 3


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_scripts_and_make_targets_exist(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
    for script in re.findall(r"python ((?:benchmarks|examples|models)/\S+\.py)", page.read_text()):
        assert (ROOT / script).exists(), script
    for target in re.findall(r"(?:^|`)make ([a-z]+)(?=`| *#| *$)", page.read_text(), re.MULTILINE):
        assert f"\n{target}:" in (ROOT / "Makefile").read_text(), target


def test_the_architecture_page_lists_the_package_in_the_order_of_its_imports():
    contract, *_ = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    checked = [re.findall(r"\w+", layer) for layer in contract["layers"]]
    rows = re.findall(r"^\| (`.*?`) \|", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)
    assert [re.findall(r"\w+", row) for row in rows] == checked
    parts = {part.name for part in pkgutil.iter_modules([str(ROOT / "sparsec")])}
    assert {name for layer in checked for name in layer} == parts
