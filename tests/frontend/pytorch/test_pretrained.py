import json

import numpy as np
import pytest

import sparsec
from sparsec.cli import main
from sparsec.frontend.models import open_model
from tests.pretrained import ENCODER, TEXT, tiny, tokens

pytestmark = [pytest.mark.ml, pytest.mark.filterwarnings("ignore:the times vary")]


def assert_close(array, tensor):
    np.testing.assert_allclose(array, tensor.detach(), atol=2e-4)


def names(ports):
    return [port.name for port in ports]


def test_every_command_takes_a_classifier_s_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = tiny("BertForSequenceClassification", **TEXT)
    model.save_pretrained("tiny")
    for command in ("compile", "analyze", "prune --sparsity 0.5", "benchmark --seconds 0.01 --no-memory"):
        assert main([*command.split(), "tiny", *["tiny.sparsec"] * command.startswith("benchmark")]) == 0
    assert (tmp_path / "tiny-pruned.onnx").is_file()
    module, feeds = sparsec.load("tiny.sparsec"), tokens(3, 20)
    feeds["token_type_ids"] = feeds["input_ids"] % 2
    assert module.layers[0].name == "/bert/encoder/layer.0/attention/self/query/MatMul"
    assert_close(module.run(["logits"], feeds)[0], model(**feeds).logits)


def test_a_pretraining_head_is_left_out(tmp_path):
    tiny("BertForMaskedLM", **TEXT).save_pretrained(tmp_path)
    (output,) = open_model(tmp_path)[0].outputs
    assert (output.name, output.shape[:2]) == ("last_hidden_state", ("batch", "sequence"))


def test_a_vision_model_takes_its_preprocessor_s_size(tmp_path):
    import torch

    model = tiny("Dinov2Model", **ENCODER | {"image_size": 64, "patch_size": 8})
    model.save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"crop_size": {"height": 32, "width": 32}}))
    module, pictures = sparsec.compile(tmp_path), torch.randn(1, 3, 32, 32)
    assert names(module.get_outputs()) == ["last_hidden_state", "pooler_output"]
    assert_close(module.run(None, {"pixel_values": pictures})[1], model(pictures).pooler_output)


def test_a_decoder_has_a_cache_that_outgrows_its_window():
    model = tiny("MistralForCausalLM", **TEXT, num_key_value_heads=2, head_dim=16, sliding_window=6)
    module, ids = sparsec.compile(model), tokens(1, 12)["input_ids"]
    assert names(module.get_outputs()) == ["logits", "present.0.key", "present.0.value"]
    cache, wanted = [np.zeros((1, 2, 0, 16), np.float32)] * 2, model(ids).logits
    for start, end in ((0, 9), (9, 10), (10, 12)):
        feeds = {"input_ids": ids[:, start:end], "attention_mask": np.ones((1, end), np.int64)}
        feeds |= {"position_ids": [list(range(start, end))]}
        logits, *cache = module.run(None, feeds | dict(zip(names(module.get_inputs())[3:], cache, strict=True)))
        assert_close(logits, wanted[:, start:end])
    greedy = model.generate(ids, max_new_tokens=8, do_sample=False, eos_token_id=None)[0, 12:].tolist()
    assert list(sparsec.generate(module, ids[0].tolist(), max_tokens=8)) == greedy


def test_a_mixture_of_experts_routes_every_input_its_own_way(capfd):
    model = tiny("MixtralForCausalLM", **TEXT, num_key_value_heads=2, num_local_experts=4, use_cache=False)
    feeds, before = tokens(1, 30), model.config._experts_implementation
    assert_close(sparsec.compile(model, verify=False).run(None, feeds)[0], model(**feeds).logits)
    assert (model.config._experts_implementation, capfd.readouterr().out) == (before, "")


def test_no_code_in_the_folder_is_run(tmp_path):
    settings = {"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config", "AutoModel": "mine.Model"}}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    (tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(sparsec.UnsupportedError, match="its own code"):
        sparsec.compile(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_weights_that_the_checkpoint_lacks_are_not_made_up(tmp_path):
    tiny("BertModel", **TEXT).save_pretrained(tmp_path)
    settings = json.loads((tmp_path / "config.json").read_text()) | {"architectures": ["BertForTokenClassification"]}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    with pytest.raises(sparsec.ModelError, match=r"lack classifier\.bias"):
        sparsec.compile(tmp_path)


def test_a_name_on_the_hub():
    source, _ = open_model("hf:sentence-transformers/all-MiniLM-L6-v2")
    assert names(source.inputs) == ["input_ids", "attention_mask", "token_type_ids"]
    assert names(source.outputs) == ["last_hidden_state"]
    with pytest.raises(sparsec.ModelError, match="check the name"):
        open_model("hf:sentence-transformers/no-such-model")
    with pytest.raises(sparsec.ModelError, match="write hf:OWNER/NAME"):
        open_model("hf:")
