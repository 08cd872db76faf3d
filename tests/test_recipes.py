"""The manual's recipes give their libraries' own results. Tiny models stand in for those that they name."""

import re
import warnings
from pathlib import Path

import numpy as np
import pytest

import sparsec
from tests.modules import ROOT, run_python
from tests.pretrained import TEXT, tiny
from tests.test_manual import follow, snippets

pytestmark = pytest.mark.ml

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
STAND_INS = {
    ENCODER: ("BertModel", {}),
    "cross-encoder/ms-marco-MiniLM-L6-v2": ("BertForSequenceClassification", {"num_labels": 1}),
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": ("BertForSequenceClassification", {}),
}
RECIPES = [code.replace("hf:", "") for _, code in snippets(ROOT / "docs/recipes.md")]


@pytest.fixture
def models(tmp_path, monkeypatch):
    """Each library takes a folder that has the model's name before the hub."""
    monkeypatch.chdir(tmp_path)
    words = sorted(set(re.findall(r"\w+", " ".join(re.findall(r'"([A-Z].*?)"', "".join(RECIPES))).lower())))
    for name, (architecture, settings) in STAND_INS.items():
        tiny(architecture, **TEXT, **settings).save_pretrained(name)
        Path(name, "vocab.txt").write_text("\n".join(["[PAD]", "[CLS]", "[SEP]", "[UNK]", "[MASK]", *words]))


@pytest.fixture
def runs(monkeypatch):
    modules, run = [], sparsec.Module.run
    monkeypatch.setattr(sparsec.Module, "run", lambda module, *rest: modules.append(module) or run(module, *rest))
    return modules


def results(code):
    exec(code, variables := {})
    labels = variables.get("labels", [])
    return [variables.get("embeddings", 0), variables.get("scores", 0), [label["score"] for label in labels]]


@pytest.mark.parametrize(("number", "graphs"), [(0, 2), (1, 1)], ids=["sentence-transformers", "pipeline"])
def test_through_torch_compile(models, runs, number, graphs):
    wanted = results(re.sub(r".*\.compile\(.*", "", RECIPES[number]))
    with warnings.catch_warnings():
        warnings.simplefilter("error", sparsec.SparsecWarning)
        got = results(RECIPES[number])
    assert len({id(module._stored) for module in runs}) == graphs  # verifying runs a module with other threads too
    for ours, theirs in zip(got, wanted, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_through_optimum(models):
    if not (packages := ROOT / ".venv-ml/optimum").is_dir():
        pytest.skip("`make setup-ml` has not installed optimum")
    check = f"""
import numpy as np
from transformers import AutoModel
assert session.get_session_options().get_session_config_entry("sparsec.borrowed")
wanted = AutoModel.from_pretrained({ENCODER!r})(**tokens).last_hidden_state.detach()
np.testing.assert_allclose(hidden, wanted, atol=1e-4)
plain = SentenceTransformer(name).encode(["A man is eating.", "It rains."])
np.testing.assert_allclose(embeddings, plain, atol=1e-4)
"""
    run_python("".join(RECIPES[2:]) + check, PYTHONPATH=f"{ROOT}:{packages}")


def test_the_page_on_integrations_runs(models, runs, tmp_path):
    page = tmp_path / "page.md"
    page.write_text((ROOT / "docs/integrations.md").read_text().replace("hf:", ""))
    assert follow(page)["scores"].shape == (8, 10)
    assert round(runs[-1].layers[0].sparsity, 2) == 0.9
