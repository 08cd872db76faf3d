"""Hugging Face folders and names, as far as they go without PyTorch."""

import json

import onnx
import pytest

import sparsec
from sparsec.cli import main
from sparsec.frontend import models
from tests.modules import assert_right, small_feed, small_model


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tiny-1.5").mkdir()
    (tmp_path / "tiny-1.5/config.json").write_text(json.dumps({"model_type": "bert"}))
    return tmp_path / "tiny-1.5"


def test_a_folder_that_has_only_an_onnx_file_needs_no_export(folder):
    (folder / "onnx").mkdir()
    onnx.save(small_model(), folder / "onnx/model.onnx")
    assert main(["compile", str(folder)]) == 0
    assert_right(sparsec.load("tiny-1.5.sparsec").run(None, small_feed()), small_feed())


def test_a_folder_without_weights_is_refused(folder):
    with pytest.raises(sparsec.ModelError, match="neither PyTorch weights"):
        sparsec.compile(folder)


def test_without_the_extra_the_error_names_it(folder, monkeypatch):
    monkeypatch.setattr(models, "find_spec", lambda package: None)
    (folder / "model.safetensors").touch()
    for model in (folder, "hf:owner/name"):
        with pytest.raises(sparsec.ToolchainError, match=r'pip install "\.\[hf\]"'):
            sparsec.analyze(model)
