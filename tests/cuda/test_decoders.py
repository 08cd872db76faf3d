"""Generation on the emulator, with the cache in place in the GPU's memory."""

import copy
import gc

import numpy as np
import pytest

import sparsec
from sparsec import hardware
from tests.cuda.test_runtime import increase, setting
from tests.decoders import NAMES, VOCABULARY, built_decoder, exported_decoder, feed_of, greedy, logits_of, session, text
from tests.graphs import onnxruntime_outputs
from tests.modules import build_c_program, run_program
from tests.runtime.test_conversation import assert_close, stored


def compiled(make, *arguments, **options):
    return sparsec.compile(make(*arguments), "cuda", "sm_90", verify=False, **options)


@pytest.fixture
def module(emulator):
    return compiled(exported_decoder)


@pytest.mark.parametrize(
    ("model", "options", "kept", "tolerance"),
    [
        ((built_decoder,), {}, "float32", 1e-4),
        ((exported_decoder,), {"precision": 16}, "float16", 1e-2),
        ((exported_decoder, NAMES, "float16"), {}, "float16", 1e-2),
        ((exported_decoder,), {"fuse": False}, None, 1e-4),
    ],
    ids=["4-bit", "precision 16", "fp16 file", "unfused"],
)
def test_reading_in_pieces_and_run_give_onnxruntimes_answers(emulator, model, options, kept, tolerance):
    module, tokens = compiled(*model, **options), text(22)
    assert stored(module) == {kept}
    conversation = sparsec.Conversation(module)
    got = [conversation.read(tokens[first:end], last=end - first) for first, end in ((0, 2), (2, 3), (3, 21), (21, 22))]
    assert_close(np.concatenate(got), logits_of(session(*model), tokens), tolerance)
    feed = feed_of(module, [5], module.run(["present.0.key", "present.0.value"], feed_of(module, tokens[:3])))
    for output, right in zip(module.run(None, feed), session(*model).run(None, feed), strict=True):
        assert output.dtype == right.dtype
        assert_close(output, right, tolerance)


def test_each_sequence_of_a_batch_has_its_own_length(emulator):
    feed = {
        NAMES[0].format(part): np.random.default_rng(0).random((2, 2, 5, 16), np.float32) for part in ("key", "value")
    }
    feed |= {"input_ids": np.array([[7], [9]]), "attention_mask": np.array([[1] * 6, [1] * 3 + [0] * 3])}
    for got, right in zip(
        compiled(built_decoder).run(None, feed), onnxruntime_outputs(built_decoder(), feed), strict=True
    ):
        assert_close(got, right)


def test_a_step_is_one_graph_and_moves_no_cache(emulator, module):
    conversation = sparsec.Conversation(module)
    for tokens in (text(40), [1], [2]):
        conversation.read(tokens)
    copied, launches, graphs = increase(
        emulator, ["copied_bytes", "launches", "graph_launches"], lambda: conversation.read([3])
    )
    assert (launches, graphs) == (0, 1)
    assert copied < 4 * VOCABULARY + 8 * 50  # the logits and the mask


def test_a_cache_grows_is_copied_and_is_given_back(emulator, module, monkeypatch):
    monkeypatch.setattr("sparsec.runtime.conversation._LEAST_ROOM", 4)
    reference = session(exported_decoder)
    assert list(sparsec.generate(module, text(2), 10)) == greedy(reference, text(2), 10)
    first = sparsec.Conversation(module)
    first.read(text(5))
    other = copy.copy(first)
    first.rewind(2)
    with setting(emulator, "free_bytes", 0), pytest.raises(sparsec.ModuleError, match="cache of 404 tokens"):
        first.read(text(200))
    assert_close(first.read([4]), logits_of(reference, [*text(2), 4])[-1:])
    assert_close(other.read([6]), logits_of(reference, [*text(5), 6])[-1:])
    del first, other
    gc.collect()
    with setting(emulator, "free_bytes", 0):  # so the memory must be what they had
        sparsec.Conversation(module).read(text(5))


def test_a_standalone_module_generates_from_c(module, tmp_path):
    module.save(folder := tmp_path / "model.sparsec", standalone=True)
    program = build_c_program(folder / "examples/generate.c", folder, hardware.host_triple())
    assert list(map(int, run_program(program, folder, 4, *text(3)).stdout.split())) == greedy(
        session(exported_decoder), text(3), 4
    )


def test_a_cuda_module_runs_inside_an_onnxruntime_session(module):
    feed = feed_of(module, text(3))
    for got, right in zip(
        sparsec.session(module).run(None, feed), session(exported_decoder).run(None, feed), strict=True
    ):
        assert_close(got, right)
