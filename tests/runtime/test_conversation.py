import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

import sparsec
from sparsec import hardware
from tests.decoders import (
    LIMIT,
    NAMES,
    VOCABULARY,
    built_decoder,
    compiled,
    exported_decoder,
    feed_of,
    greedy,
    logits_of,
    session,
    text,
)
from tests.graphs import onnxruntime_outputs
from tests.modules import build_c_program, run_program, run_python
from tests.networks import kernels

KINDS = [exported_decoder, built_decoder]


def assert_close(got, right, tolerance=1e-4):
    np.testing.assert_allclose(got, right, rtol=0, atol=tolerance * np.abs(right).max())


def stored(module):
    return {cache.stored for cache in module._decoder().caches}


def read_unevenly(module, tokens):
    """In pieces, one token at a time, and across the growth of the cache and the blocks of attention."""
    conversation, cuts = sparsec.Conversation(module), [0, 1, 3, 6, 250, 251, 254, 255, 256, 257, 513, 514, len(tokens)]
    return np.concatenate([conversation.read(tokens[a:b], last=b - a) for a, b in pairwise(cuts)])


@pytest.mark.parametrize("make", KINDS)
def test_a_cache_in_place_gives_the_logits_of_one_call(make):
    assert stored(compiled(make)) == {"float32"}
    assert_close(read_unevenly(compiled(make), text(520)), logits_of(session(make), text(520)))


def test_a_sliding_window_hides_whole_blocks():
    assert_close(
        read_unevenly(compiled(built_decoder, 0, 40), text(520)), logits_of(session(built_decoder, 0, 40), text(520))
    )


def test_a_cache_that_other_operators_read_is_copied():
    module = compiled(exported_decoder, fuse=False)
    assert stored(module) == {None}
    assert_close(read_unevenly(module, text(520)), logits_of(session(exported_decoder), text(520)))


@pytest.mark.parametrize(("arguments", "precision"), [((NAMES, "float16"), 32), ((), 16)])
def test_a_cache_is_narrow_where_the_file_or_the_precision_is(arguments, precision):
    module, reference = (
        compiled(exported_decoder, *arguments, precision=precision),
        session(exported_decoder, *arguments),
    )
    assert stored(module) == {"float16"}
    assert_close(read_unevenly(module, text(520)), logits_of(reference, text(520)), 1e-2)
    for got, right in zip(*(engine.run(None, feed_of(engine, text(9))) for engine in (module, reference)), strict=True):
        assert got.dtype == right.dtype
        assert_close(got, right, 1e-2)


def test_run_still_gives_every_logit_and_each_sequence_its_own_length():
    feed, rng = feed_of(compiled(built_decoder), [7]), np.random.default_rng(0)
    feed = {name: rng.standard_normal((2, 2, 5, 16), np.float32) for name in feed if "past" in name}
    feed |= {"input_ids": np.array([[7], [9]]), "attention_mask": np.array([[1] * 6, [1] * 3 + [0] * 3])}
    for got, right in zip(
        compiled(built_decoder).run(None, feed), onnxruntime_outputs(built_decoder(), feed), strict=True
    ):
        assert_close(got, right)


@pytest.mark.parametrize("make", KINDS)
def test_no_later_call_changes_what_run_gave(make):
    module, names = compiled(make), ["present.0.key", "present.0.value"]
    caches = module.run(names, feed_of(module, text(5)))
    first = module.run(names, feed_of(module, [1], caches))
    kept = [array.copy() for array in (*caches, *first)]
    module.run(names, feed_of(module, [2], caches))
    list(sparsec.generate(module, text(5), 5))
    for array, before in zip((*caches, *first), kept, strict=True):
        np.testing.assert_array_equal(array, before)


def test_conversations_share_a_module_across_threads():
    module, prompts = compiled(built_decoder), [text(3 + 40 * seed, seed) for seed in range(6)]
    alone = [list(sparsec.generate(module, prompt, 100)) for prompt in prompts]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda prompt: list(sparsec.generate(module, prompt, 100)), prompts)) == alone


@pytest.mark.parametrize("options", [{}, {"fuse": False}])
def test_a_rewind_a_copy_and_a_failure_leave_the_rest_as_it_was(options):
    conversation, reference = sparsec.Conversation(compiled(exported_decoder, **options)), session(exported_decoder)
    conversation.read(text(30))
    other = copy.copy(conversation)
    conversation.rewind(10)
    with pytest.raises(sparsec.InputError, match=f"index {VOCABULARY} is out of range"):
        conversation.read([*text(200), VOCABULARY])
    assert_close(conversation.read([4, 5]), logits_of(reference, [*text(10), 4, 5])[-1:])
    assert_close(other.read([6]), logits_of(reference, [*text(30), 6])[-1:])


@pytest.mark.parametrize("make", KINDS)
def test_only_the_last_logits_are_computed_and_tied_embeddings_are_stored_once(make):
    module = compiled(make)
    assert module._call(feed_of(module, text(9)), None, 2)[0].shape == (1, 2, VOCABULARY)
    assert "tied_rows" in kernels(module, feed_of(module, [1]))


def test_a_module_that_does_not_describe_its_ports_generates_too():
    own = compiled(built_decoder)._stored
    older = replace(own.manifest, variants=tuple(replace(variant, decoder=None) for variant in own.manifest.variants))
    module = pickle.loads(pickle.dumps(sparsec.Module(replace(own, manifest=older))))
    assert list(sparsec.generate(module, text(6), 8)) == greedy(session(built_decoder), text(6), 8)


@pytest.mark.parametrize(("make", "options"), [(built_decoder, {}), (exported_decoder, {"fuse": False})])
def test_a_standalone_module_generates_from_c_and_from_python(make, options, tmp_path):
    folder, prompt = tmp_path / "model.sparsec", text(250)
    compiled(make, **options).save(folder, standalone=True)
    right = list(sparsec.generate(compiled(make, **options), prompt, 300))
    program = build_c_program(folder / "examples/generate.c", folder, hardware.host_triple(), "-fsanitize=address")
    assert list(map(int, run_program(program, folder, 300, *prompt).stdout.split())) == right
    assert f"limit of {LIMIT}" in run_program(program, folder, LIMIT, *prompt, status=1).stderr
    script = f"import sparsec_runtime as s; print(list(s.generate(s.load({str(folder)!r}), {prompt}, 300)))"
    assert run_python(script, PYTHONPATH=str(folder / "python")).strip() == str(right)
