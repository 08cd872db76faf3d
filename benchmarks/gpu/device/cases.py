"""The weights and inputs that a kernel is checked and timed on. They are made where they are used, from seeds."""

from collections.abc import Callable
from dataclasses import asdict
from itertools import combinations
from typing import Any

import numpy as np

from sparsec.formats import cuda
from sparsec.formats.cuda import Bitmask, Blocks, Codes, Csr, Deltas, GpuFormat, TwoOfFour
from sparsec.sparsity.matrix import Matrix
from sparsec.sparsity.quantised import QuantisedMatrix

EPSILON = 1e-5  # of a trial that ends in a norm
_PAIRS = np.array([np.isin(range(4), pair) for pair in combinations(range(4), 2)])


def described(stored: GpuFormat) -> dict[str, Any]:
    return {"class": type(stored).__name__, **asdict(stored)}


def format_from(description: dict[str, Any]) -> GpuFormat:
    fields = description | {"codes": description["codes"] and Codes(**description["codes"])}
    return getattr(cuda, fields.pop("class"))(**fields)


def patterns_for(stored: GpuFormat) -> list[str]:
    if isinstance(stored, Blocks):
        return ["blocks 0.9", "blocks 0.7"]
    if isinstance(stored, Csr):
        return ["unstructured 0.9", "unstructured 0.98", "uneven 0.9"]
    if isinstance(stored, Bitmask | Deltas):
        return ["unstructured 0.7", "unstructured 0.5", "uneven 0.9"]
    return ["2:4"] if isinstance(stored, TwoOfFour) else ["dense"]


def make_weight(pattern: str, outputs: int, inputs: int, dtype: np.dtype, seed: int = 0) -> np.ndarray:
    """As fp32 values that the type holds exactly. "uneven" has rows from empty to full."""
    rng = np.random.default_rng(seed)
    kind, _, zeros = pattern.partition(" ")
    density = 1 - float(zeros or 0)
    if kind == "2:4":
        kept = _PAIRS[rng.integers(len(_PAIRS), size=(outputs, -(-inputs // 4)), dtype=np.uint8)].reshape(outputs, -1)
    elif kind == "blocks":
        kept = (rng.random((-(-outputs // 64), -(-inputs // 8))) < density).repeat(64, axis=0).repeat(8, axis=1)
    elif kind == "uneven":
        shares = rng.permutation(np.linspace(0, 1, outputs)) ** (1 / density - 1)
        kept = rng.random((outputs, inputs), np.float32) < shares[:, None]
    else:
        kept = rng.random((outputs, inputs), np.float32) < density
    values = rng.standard_normal((outputs, inputs), np.float32) / np.sqrt(inputs, dtype=np.float32)
    values = np.abs(values) if kind == "positive" else values
    return (values * kept[:outputs, :inputs]).astype(dtype).astype(np.float32)


def in_codes(weight: np.ndarray, codes: Codes | None) -> Matrix:
    """A weight with the same zeros, which the codes hold exactly. Groups differ in scale and in zero-point."""
    if not codes:
        return Matrix(weight)
    if codes.bits == 16:
        return Matrix((weight.astype(np.float16).astype(np.float32).view(np.uint32) & 0xFFFF0000).view(np.float32))
    rng, group = np.random.default_rng(1), codes.group or weight.shape[1]
    groups = len(weight), -(-weight.shape[1] // group)
    zeros = (
        rng.integers(1 << codes.bits, size=groups, dtype=np.int16) if codes.group else np.full(groups, 128, np.int16)
    )
    levels = rng.integers(1 << codes.bits, size=weight.shape, dtype=np.int16)
    levels = (levels - zeros.repeat(group, axis=1)[:, : weight.shape[1]]) * (weight != 0)
    return QuantisedMatrix(levels, rng.uniform(-0.01, 0.01, groups), group) if codes.group else Matrix(levels)


def make_input(tokens: int, inputs: int, dtype: np.dtype) -> np.ndarray:
    return np.random.default_rng(tokens).standard_normal((tokens, inputs), np.float32).astype(dtype)


class Packed:
    def __init__(self, stored: GpuFormat, weight: np.ndarray) -> None:
        matrix = in_codes(weight, stored.codes)
        arrays = stored.pack(matrix)
        self.weight, self.load, self._extent = (
            matrix.dense().astype(np.float64),
            stored.load(matrix),
            stored.extent(arrays),
        )
        self._arrays = {name: array.reshape(-1) for name, array in arrays.items()}

    def feed(self, x: np.ndarray, schedule: int) -> dict[str, np.ndarray]:
        """For a module of `build_trial`."""
        return {"x": x, **self._arrays, "sizes": np.empty((schedule, self._extent, 0), np.uint8)}

    def checker(self, x: np.ndarray, normed: bool = False) -> Callable[[np.ndarray], float]:
        """Gives an answer's error over the largest right value, on at most 300 tokens from the first to the last."""
        sample = np.unique(np.linspace(0, len(x) - 1, 300).astype(int))
        right = x[sample].astype(np.float64) @ self.weight.T
        if normed:
            right = (right - right.mean(axis=1, keepdims=True)) / np.sqrt(right.var(axis=1, keepdims=True) + EPSILON)
        return lambda got: relative_error(got[sample], right)

    def error(self, x: np.ndarray, got: np.ndarray, normed: bool = False) -> float:
        return self.checker(x, normed)(got)


def relative_error(got: np.ndarray, right: np.ndarray) -> float:
    """A NaN, which JSON cannot hold, counts as a huge error."""
    difference = np.abs(got.astype(np.float64) - right).max() / max(np.abs(right).max(), 1e-30)
    return float(np.nan_to_num(difference, nan=1e30, posinf=1e30))
