import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.special

from sparsec.frontend.onnx.read import read_model
from sparsec.options import Options
from sparsec.tools.compression.agreement import Output, compare, describe_outputs
from sparsec.tools.compression.allocation import Allocator
from sparsec.tools.compression.data import gather
from sparsec.tools.compression.evaluation import Scored
from sparsec.tools.compression.judge import Judge, Verdict
from sparsec.tools.compression.prices import Prices
from sparsec.tools.compression.probing import probed
from sparsec.tools.compression.rehearsal import rehearsed_rate
from sparsec.tools.compression.steering import Steering
from sparsec.tools.compression.strategies import Gradual, _Stage
from sparsec.tools.compression.survey import survey
from tests.compressible import correlated, network_of, perceptron, texts, transformer
from tests.graphs import Graph, onnxruntime_outputs


def test_the_layer_that_matters_less_loses_more():
    g = Graph()
    x = g.input("x", ["batch", 128])
    loud, faint = (g.linear(g.op(curve, x), 128, 128, 0) for curve in ("Tanh", "Sin"))
    network = network_of(g.model(g.op("Add", loud, g.op("Mul", faint, 0.1))))
    batches, outputs = [{"x": g.random(600, 128)}], [Output(g.nodes[-1].output[0], "values", 1.0)]
    prices = Prices(network, batches[0], Options(arch="x86-64-v3", threads=1), lambda: None)
    sensitivity = probed(network, outputs, batches, lambda: None)
    importances = [sensitivity.importance[site][0] for site in network.sites]
    assert importances == pytest.approx([1 / 128, 0.01 / 128], rel=0.01)
    allocator = Allocator(network, survey(network, [], batches, sensitivity, prices.patterns, lambda: None), prices)
    careful, bold = (allocator.within(harm, 1.0) for harm in (0.005, 0.1))
    assert careful.pruning_harm + careful.rounding_harm <= 0.005 and bold.seconds < careful.seconds
    first, second = (careful.targets[site].rule.sparsity for site in network.sites)
    assert first < 0.3 and second > 0.7
    assert allocator.within(1e6, 1.0, careful.seconds).pruning_harm < 2 * careful.pruning_harm


@pytest.mark.parametrize(
    ("model", "feeds", "kind"),
    [
        (perceptron("y"), {"x": correlated(4, 32)}, "classes"),
        (perceptron("sentence_embedding"), {"x": correlated(4, 32)}, "embeddings"),
        (perceptron("y", outputs=1), {"x": correlated(4, 32)}, "values"),
        (transformer(), texts(4), "embeddings"),
    ],
)
def test_the_kind_of_an_output_is_told(model, feeds, kind):
    network, answers = network_of(model), {model.graph.output[0].name: onnxruntime_outputs(model, feeds)[0]}
    assert [output.kind for output in describe_outputs(network.source, network.sites, answers)] == [kind]


def test_tokens_agree_without_their_padding():
    old = np.eye(3, dtype=np.float32)[[[0, 1, 2], [0, 1, 2]]]
    new = np.eye(3, dtype=np.float32)[[[0, 1, 0], [0, 0, 0]]]
    feeds = {"attention_mask": np.array([[1, 1, 1], [1, 0, 0]])}
    agreement = compare([Output("y", "tokens", 1.0)], [feeds], [{"y": old}], [{"y": new}])
    assert (agreement.score, agreement.count) == (0.75, 4)


@pytest.mark.parametrize(
    ("read", "pooling"),
    [
        (lambda y, mask: (y * mask[..., None]).sum(1), "mean"),
        (lambda y, mask: y[:, 0], "first"),
        (lambda y, mask: y.max(1), None),
    ],
)
def test_it_is_found_which_tokens_a_score_reads(read, pooling):
    model, feeds = transformer(), texts(8)
    judge = Judge(read_model(model), network_of(model).sites, feeds, None)
    judge.score_by(lambda run: np.abs(read(run(feeds)[0], feeds["attention_mask"])).mean())
    assert (judge.outputs[0].pooling, judge.count) == (pooling, 8)


def verdict(loss, divergence, scored=None):
    return Verdict(0.0, loss, divergence, 1.0, scored or divergence)


def steering_for(count, rehearsed=np.nan):
    return Steering(
        SimpleNamespace(
            outputs=[Output("y", "classes", 1.0)], count=count, is_agreement=False, rehearsed_rate=lambda *_: rehearsed
        ),
        0.99,
    )


def test_a_small_sample_gets_a_margin():
    near = verdict(0.009, 0.055)
    small, large = steering_for(300), steering_for(300_000)
    for steering in (small, large):
        steering.learn(near, 1)
    assert large.accepts(near) and not small.accepts(near)
    assert not large.accepts(verdict(0.0101, 1e-6))


def test_a_lucky_score_is_not_believed():
    steering, lucky = steering_for(500), verdict(0.004, 0.2)
    for each in (verdict(0.02, 0.08), verdict(0.035, 0.15), lucky):
        steering.learn(each, 1)
    assert not steering.accepts(lucky)
    assert 0.02 < steering.limit < 0.08


def test_a_score_on_fitted_examples_is_not_believed():
    steering, flattered = steering_for(5000), verdict(0.0, 0.07, scored=1e-4)
    steering.learn(flattered, 1)
    assert not steering.accepts(flattered)
    assert steering.limit == pytest.approx(steering_for(5000).limit, rel=0.1)


def test_luck_on_fitted_examples_does_not_buy_more_divergence():
    steering = steering_for(250)
    beyond = 1.5 * steering.limit
    assert steering.accepts(verdict(-0.004, beyond))
    assert not steering.accepts(verdict(-0.004, beyond, scored=beyond / 4))


@pytest.mark.parametrize(
    ("divergence", "accepted", "goes_on"), [(0.09, True, True), (0.09, False, False), (0.05, False, True)]
)
def test_the_search_steps_back_from_a_model_that_was_rejected_near_the_limit(divergence, accepted, goes_on):
    attempts, steering = [SimpleNamespace(accepted=accepted)], SimpleNamespace(limit=0.1)
    base, refitted, distilled = (_Stage(None, object(), each) for each in (0.03, 0.12, divergence))
    search = SimpleNamespace(clock=None, attempts=attempts, steering=steering)
    gradual = Gradual(search, SimpleNamespace(classifies=False), base)
    gradual._learn(refitted, distilled)
    assert gradual._base is (distilled if goes_on else base)


def test_a_rehearsal_moves_the_aim():
    plain, fragile = steering_for(250), steering_for(250, rehearsed=0.6)
    for steering in (plain, fragile):
        steering.learn(verdict(0.0, 1e-4), 1)
    assert fragile.limit < plain.limit / 2


@pytest.mark.parametrize("probabilities", [False, True])
def test_a_rehearsal_on_small_errors_foretells_the_loss_of_large_ones(probabilities):
    random, output = np.random.default_rng(0), Output("y", "classes", 1.0, probabilities)
    logits = 3 * random.standard_normal((20_000, 5))
    labels = (logits + random.gumbel(size=logits.shape)).argmax(1)

    def answers(noise):
        noisy = logits + noise * random.standard_normal(logits.shape)
        return [{"y": scipy.special.softmax(noisy, 1) if probabilities else noisy}]

    def accuracy(answers):
        return np.mean(answers[0]["y"].argmax(1) == labels)

    exact, rough = answers(0), answers(1)
    divergence = compare([output], [{}], exact, rough).divergence
    rate, none = (
        rehearsed_rate(output, Scored(0, [{}], exact, answers(noise), accuracy), accuracy(exact), divergence, 0)
        for noise in (0.01, 0)
    )
    assert rate * divergence == pytest.approx(1 - accuracy(rough) / accuracy(exact), rel=0.15)
    assert np.isnan(none)


def test_an_evaluate_with_other_inputs_each_time_is_not_rehearsed():
    model, calls = perceptron("logits"), itertools.count()

    def evaluate(run):
        (logits,) = run({"x": correlated(50, 32, next(calls))})
        return np.isfinite(logits).mean()

    feeds = {"x": correlated(64, 32)}
    source, judge = read_model(model), Judge(read_model(model), network_of(model).sites, feeds, None)
    judge.score_by(evaluate)
    judge.hold_out(gather(source, [feeds])[0], 10)
    assert judge.verdict(source).loss == 0
    assert np.isnan(judge.rehearsed_rate(0.1, 1))
