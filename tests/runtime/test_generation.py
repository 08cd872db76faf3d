import json
from collections import Counter

import numpy as np
import onnx
import pytest

import sparsec
from sparsec import InputError, ModelError, OptionError
from tests.decoders import (
    LIMIT,
    VOCABULARY,
    built_decoder,
    compiled,
    exported_decoder,
    greedy,
    logits_of,
    merged_decoder,
    session,
    text,
)
from tests.modules import small_module
from tests.networks import encoder


@pytest.fixture
def module():
    return compiled(exported_decoder)


@pytest.mark.parametrize("kind", [(exported_decoder,), (built_decoder,), (exported_decoder, ("{}_in", "new_{}"))])
def test_greedy_text_equals_onnxruntimes(kind):
    tokens = list(sparsec.generate(compiled(*kind), np.array(text(6)), max_tokens=30))
    assert tokens == greedy(session(*kind), text(6), 30)
    assert {type(token) for token in tokens} == {int}
    assert len(set(tokens)) > 5


def test_a_merged_file_is_told_whether_it_has_a_past():
    assert list(sparsec.generate(compiled(merged_decoder), text(6), 9)) == greedy(session(exported_decoder), text(6), 9)


def test_it_ends_before_a_stop_token(module):
    tokens = list(sparsec.generate(module, text(6), 20))
    for stop in (tokens[9], [VOCABULARY, tokens[9]]):
        assert list(sparsec.generate(module, text(6), 20, stop=stop)) == tokens[: tokens.index(tokens[9])]
    assert list(sparsec.generate(module, text(6), 0)) == []


@pytest.mark.parametrize(("top_k", "top_p"), [(None, None), (5, None), (None, 0.6), (None, 0.97), (9, 0.7), (999, 1.0)])
def test_draws_follow_the_distribution(module, top_k, top_p):
    weights = np.exp(logits_of(session(exported_decoder), [3])[-1].astype(np.float64) / 0.8)
    order = np.argsort(-weights)[:top_k]
    shares = weights[order] / weights[order].sum()
    order = order[np.cumsum(shares) - shares < (top_p or 1)]
    conversation = sparsec.Conversation(module)
    drawn = Counter(next(sparsec.generate(conversation, [3], 1, 0.8, top_k, top_p, seed=seed)) for seed in range(1000))
    assert set(drawn) <= set(order)
    seen = np.cumsum([drawn[token] for token in order]) / 1000
    np.testing.assert_allclose(seen, np.cumsum(weights[order]) / weights[order].sum(), atol=0.05)


def test_a_seed_repeats_the_draws(module):
    first, again, other = (list(sparsec.generate(module, [3], 30, temperature=1.0, seed=seed)) for seed in (1, 1, 2))
    assert first == again != other


def test_a_conversation_reads_only_what_is_new(module, monkeypatch):
    conversation, lengths, step = sparsec.Conversation(module), [], sparsec.Conversation._step
    reply = list(sparsec.generate(conversation, text(50), 10))
    prompt = [*text(50), *reply[:4], reply[4] ^ 1, 2, 3]
    right = list(sparsec.generate(module, prompt, 3))
    monkeypatch.setattr(
        sparsec.Conversation, "_step", lambda self, ids, n: lengths.append(len(ids)) or step(self, ids, n)
    )
    assert list(sparsec.generate(conversation, prompt, 3)) == right
    assert lengths == [3, 1, 1]


@pytest.mark.parametrize("make", [exported_decoder, built_decoder])
def test_a_context_past_the_limit_is_refused(make):
    with pytest.raises(InputError, match=f"{LIMIT + 1} tokens is past the model's limit of {LIMIT}"):
        sparsec.generate(compiled(make), text(LIMIT + 1))
    tokens = []
    with pytest.raises(InputError, match="limit"):
        tokens.extend(sparsec.generate(compiled(make), text(LIMIT - 2)))
    assert len(tokens) == 3


@pytest.mark.parametrize(("vocabulary", "limit"), [(VOCABULARY, 64), (50257, LIMIT)])
def test_the_limit_is_read_from_the_models_own_configuration(vocabulary, limit, tmp_path):
    onnx.save(exported_decoder(), tmp_path / "model.onnx")
    config = {"max_position_embeddings": 64, "vocab_size": vocabulary}
    (tmp_path / "config.json").write_text(json.dumps(config), "utf-8-sig")
    assert sparsec.Conversation(sparsec.compile(tmp_path / "model.onnx", verify=False)).limit == limit


def test_the_limit_is_read_from_the_files_metadata():
    model = onnx.load_from_string(exported_decoder().SerializeToString())
    model.metadata_props.add(key="max_position_embeddings", value="48")
    assert sparsec.Conversation(sparsec.compile(model, verify=False)).limit == 48


@pytest.mark.parametrize(
    ("arguments", "kind", "words"),
    [
        ({"prompt_ids": []}, InputError, "empty"),
        ({"prompt_ids": "Hello"}, InputError, "token ids from the model's tokenizer"),
        ({"prompt_ids": [1.5]}, InputError, "token ids"),
        ({"prompt_ids": [-1]}, InputError, "negative"),
        ({"prompt_ids": [[1, 2], [3, 4]]}, InputError, "one sequence"),
        ({"max_tokens": -1}, OptionError, "max_tokens"),
        ({"temperature": float("nan")}, OptionError, "temperature"),
        ({"top_k": 0}, OptionError, "top_k"),
        ({"top_p": 0}, OptionError, "top_p"),
        ({"stop": "</s>"}, OptionError, "stop must be token ids"),
        ({"seed": -3}, OptionError, "seed"),
        ({"module": "model.onnx"}, OptionError, "Module"),
    ],
)
def test_bad_arguments_are_refused_before_any_token_is_asked_for(module, arguments, kind, words):
    with pytest.raises(kind, match=words):
        sparsec.generate(**{"module": module, "prompt_ids": [1], **arguments})


def test_a_module_that_is_no_decoder_is_refused():
    with pytest.raises(ModelError, match=r"no decoder.*token ids"):
        sparsec.generate(small_module(), [1])
    with pytest.raises(ModelError, match=r"no decoder.*no key/value cache"):
        sparsec.generate(compiled(encoder, 1), [1])
