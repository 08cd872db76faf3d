from dataclasses import dataclass

import numpy as np
import pytest

from sparsec.epilogues import Activation, Bias, Gate, Norm, Residual, Scale, Step
from sparsec.epilogues.requantise import Requantise
from sparsec.epilogues.step import known_results
from sparsec.schedules import tir
from tests.kernels import run_kernel

X, OTHER, FIRST, SECOND = np.random.default_rng(0).standard_normal((4, 8), np.float32)
STEPS = [Bias(FIRST), Scale(FIRST, SECOND), Residual(), Gate(), Requantise(0.01, 100, 8), Activation("silu")]


@dataclass(frozen=True, eq=False)
class Power(Step):
    exponent: int
    factors: np.ndarray

    name = "power"

    def apply(self, value, constants, operands):
        return value**self.exponent * constants[0]

    def evaluate(self, values, *operands):
        return values**self.exponent * self.factors


def test_a_key_follows_the_compiled_fields_and_not_the_constants():
    assert Power(2, FIRST).key == Power(2, SECOND).key != Power(3, FIRST).key
    assert Requantise(0.1, 3, 8).key == Requantise(0.2, 5, 4).key
    assert Norm(True, 1e-5, FIRST, SECOND).key != Norm(True, 1e-6, FIRST, SECOND).key
    assert len({step.key for step in STEPS}) == len(STEPS)


@pytest.mark.parametrize("step", STEPS, ids=lambda step: step.name)
def test_a_step_evaluates_to_what_its_kernel_gives_also_on_fewer_features(step):
    with tir.function("step", step.key) as f:
        x, other, constants, y = (f.pointer(name) for name in "xocy")
        loaded = [constants.load(8 * at, 8) for at in range(len(step.constants))]
        y[0] = step.apply(x.load(0, 8), loaded, [other.load(0, 8)])
    got, kept = np.empty_like(X), np.arange(8) % 3 > 0
    run_kernel(f.built)(X, OTHER, np.concatenate([*step.constants, X]), got)
    np.testing.assert_allclose(step.evaluate(X, OTHER), got, rtol=1e-5)
    np.testing.assert_allclose(step.of_features(kept).evaluate(X[kept], OTHER[kept]), got[kept], rtol=1e-5)


def test_a_norm_evaluates_its_whole_row():
    got = Norm(True, 0.0, FIRST, SECOND).evaluate(X)
    np.testing.assert_allclose(got, (X - X.mean()) / X.std() * FIRST + SECOND, rtol=1e-5)


def test_only_a_zero_factor_makes_an_unknown_value_known():
    values, operands = np.array([np.nan, np.nan, 2.0]), [np.array([0.0, 1.0, 3.0]), np.ones(3)]
    np.testing.assert_array_equal(known_results([Gate(), Residual()], values, operands), [1, np.nan, 7])
