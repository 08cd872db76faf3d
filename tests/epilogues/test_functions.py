import numpy as np
import pytest
from scipy import special

from sparsec.epilogues import Activation, functions
from sparsec.epilogues.activations import _CURVES
from sparsec.schedules import tir
from tests.kernels import run_kernel

SIZES = np.concatenate([np.linspace(0, 12, 3000), np.geomspace(1e-20, 1e30, 999)])
POINTS = np.concatenate([SIZES, -SIZES, [np.nan, np.nan]]).astype(np.float32)
PARAMETERS = {"clip": (-1.0, 6.0), "leaky_relu": (0.1,), "hard_sigmoid": (0.2, 0.5)}
ACTIVATIONS = [Activation(kind, PARAMETERS.get(kind, ())) for kind in _CURVES]


def generated(name, curve):
    with tir.function("curve", name) as f:
        x, y = f.pointer("x"), f.pointer("y")
        with tir.loop(0, len(POINTS), 8) as at:
            y[at] = curve(x.load(at, 8))
    result = np.empty_like(POINTS)
    run_kernel(f.built)(POINTS, result)
    return result


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda activation: activation.kind)
def test_activations_are_accurate_and_pass_nan_on(activation):
    with np.errstate(all="ignore"):
        right = activation.evaluate(POINTS.astype(float)).astype(np.float32)
    got = generated(activation, lambda x: activation.apply(x, (), ()))
    np.testing.assert_allclose(got, right, rtol=2e-6, atol=1e-6)


@pytest.mark.parametrize(("name", "reference"), [("exp", np.exp), ("erf", special.erf), ("tanh", np.tanh)])
def test_functions_keep_their_digits_near_zero(name, reference):
    with np.errstate(over="ignore"):
        right = reference(POINTS.astype(float)).astype(np.float32)
    np.testing.assert_allclose(generated(name, getattr(functions, name)), right, rtol=2e-6, atol=1e-37)
