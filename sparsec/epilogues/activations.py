"""Activations, each given once as TIR and once as a numpy reference."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special
from tvm import tirx

from sparsec.epilogues import functions
from sparsec.epilogues.functions import like, once
from sparsec.epilogues.step import Step


class _Curve(NamedTuple):
    generate: Callable[..., tirx.Expr]
    evaluate: Callable[..., np.ndarray]
    cost: float = 0


def _leaky_relu(x: tirx.Expr, slope: float) -> tirx.Expr:
    return once(x, lambda x: tirx.Select(x < like(x, 0.0), x * like(x, slope), x))


def _hard_sigmoid(x: tirx.Expr, slope: float, offset: float) -> tirx.Expr:
    return functions.clip(x * like(x, slope) + like(x, offset), 0.0, 1.0)


_CURVES = {
    "relu": _Curve(functions.relu, lambda x: np.maximum(x, 0)),
    "clip": _Curve(functions.clip, np.clip),
    "leaky_relu": _Curve(_leaky_relu, lambda x, slope: np.where(x < 0, x * slope, x)),
    "gelu": _Curve(functions.gelu, lambda x: x * special.ndtr(x), 1),
    "gelu_tanh": _Curve(
        functions.gelu_tanh, lambda x: x * special.expit(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)), 1.5
    ),
    "silu": _Curve(functions.silu, lambda x: x * special.expit(x), 1),
    "quick_gelu": _Curve(lambda x: functions.silu(x, 1.702), lambda x: x * special.expit(1.702 * x), 1),
    "sigmoid": _Curve(functions.sigmoid, special.expit, 1),
    "tanh": _Curve(functions.tanh, np.tanh, 0.5),
    "hard_sigmoid": _Curve(_hard_sigmoid, lambda x, slope, offset: np.clip(x * slope + offset, 0, 1)),
    "hard_swish": _Curve(
        lambda x: once(x, lambda x: x * _hard_sigmoid(x, 1 / 6, 0.5)), lambda x: x * np.clip(x / 6 + 0.5, 0, 1)
    ),
    "squared_relu": _Curve(lambda x: once(functions.relu(x), lambda x: x * x), lambda x: np.maximum(x, 0) ** 2),
}


@dataclass(frozen=True)
class Activation(Step):
    kind: str
    parameters: tuple[float, ...] = ()  # clip: low, high; leaky_relu: slope; hard_sigmoid: slope, offset

    @property
    def name(self) -> str:
        return self.kind

    @property
    def cost(self) -> float:
        return _CURVES[self.kind].cost

    def apply(self, value: tirx.Expr, constants: Sequence[tirx.Expr], operands: Sequence[tirx.Expr]) -> tirx.Expr:
        return _CURVES[self.kind].generate(value, *self.parameters)

    def evaluate(self, values: np.ndarray, *operands: np.ndarray) -> np.ndarray:
        return _CURVES[self.kind].evaluate(values, *self.parameters)
