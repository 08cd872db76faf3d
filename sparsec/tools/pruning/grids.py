"""Grids of 8 bits for a layer's inputs and weights. Outliers move into the weights where that helps."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

# Two products with 255 then fit the 16 bits in which x86 adds them without VNNI, in onnxruntime as here.
_LEVELS = 64
_SPARSE_LEVELS = 36  # more products then fit, which is a tenth faster, and pruning has done far more harm
_BLOCK = 32  # rows, of which only the extremes are taken to be clipped
_RANGES = 0.8 ** np.arange(12)
_FEWEST_VALUES, _HEADROOM = 1000, 1.5  # with fewer of each feature, their range is not known, and gets room to spare
_SMOOTHINGS = (0.5, 0.8)
_WORTH_SMOOTHING = 0.6  # it costs a multiplication


@dataclass(frozen=True, eq=False)
class Grid:
    """Level `zero + round(x / (step * smoothing))`, from 0 to 255."""

    step: float
    zero: int
    smoothing: np.ndarray | None  # for each feature or channel

    def columns(self, count: int) -> np.ndarray:
        """What each column of a weight is multiplied by."""
        return np.ones(count, np.float32) if self.smoothing is None else np.resize(self.smoothing, count)


def weight_levels(matrix: np.ndarray) -> int:
    """To each side of zero."""
    return _SPARSE_LEVELS if np.count_nonzero(matrix) < 0.4 * matrix.size else _LEVELS


def weight_steps(matrix: np.ndarray) -> np.ndarray:
    largest = np.abs(matrix).max(axis=1)
    return np.where(largest > 1e-20, largest / weight_levels(matrix), 1).astype(np.float32)


def choose_grid(
    rows: np.ndarray,
    channels: int,
    matrices: Sequence[np.ndarray],
    importances: Sequence[np.ndarray],
    shared: bool = False,
) -> tuple[Grid, list[float]]:
    """For layers that share these input rows. Also each layer's mean square error, weighted by its importances.

    A `shared` grid also serves readers that are not among these layers, and that need every channel.
    """
    if rows.shape[1] != matrices[0].shape[1]:  # in a convolution with groups, a column meets several channels
        channels = 1
    values = rows.reshape(-1, channels)
    size = min(_BLOCK, len(values))
    blocks = values[: len(values) // size * size].reshape(-1, size, channels)
    lows, highs = np.minimum(blocks.min(axis=1), 0), np.maximum(blocks.max(axis=1), 0)
    power = np.einsum("ij,ij->j", values, values) / len(values)
    variance = np.maximum(power - np.square(values.mean(axis=0)), 0)  # the bias takes a weight's mean error
    pairs = list(zip(matrices, importances, strict=True))
    gains = np.stack([(importance @ np.square(matrix)).reshape(-1, channels).sum(0) for matrix, importance in pairs])
    gains += shared * gains.mean(axis=1, keepdims=True)
    scarce = len(values) < _FEWEST_VALUES
    magnitudes = np.stack([np.abs(matrix).max(axis=0).reshape(-1, channels).max(axis=0) for matrix in matrices]).max(0)

    def best_with(smoothing: np.ndarray | None) -> tuple[Grid, np.ndarray]:
        factors = np.ones(channels, np.float32) if smoothing is None else smoothing
        low, high = lows / factors, highs / factors
        weights = gains * np.square(factors)

        def errors(bottom: float, top: float) -> np.ndarray:
            clipped = np.square(np.maximum(high - top, 0)).mean(0) + np.square(np.minimum(low - bottom, 0)).mean(0)
            return weights @ (2 * clipped / size + np.minimum(((top - bottom) / 255) ** 2 / 12, power / factors**2))

        ranges = np.array([_HEADROOM]) if scarce else _RANGES
        top = min(float(high.max()) * ranges, key=lambda top: errors(float(low.min()), top).sum())
        bottom = min(float(low.min()) * ranges, key=lambda bottom: errors(bottom, top).sum())
        step = max(float(top - bottom) / 255, 1e-20)
        grid, total = Grid(step, round(-bottom / step), smoothing), errors(bottom, top)
        for at, (matrix, importance) in enumerate(pairs):
            every = max(len(matrix) // 128, 1)
            part, spread = matrix[::every], np.resize(variance / factors**2, matrix.shape[1])
            noise = np.square(weight_steps(part * grid.columns(part.shape[1]))) / 12 * ((part != 0) @ spread)
            total[at] += importance.sum() * np.average(noise, weights=importance[::every] + 1e-30)
        return grid, total

    plain = best_with(None)
    if scarce or shared:
        return plain[0], plain[1].tolist()
    seen = np.arange(len(blocks)) * 8 // len(blocks) % 2 == 0  # the others show how far unseen inputs go beyond these
    reach = _floored(np.maximum(highs[seen].max(axis=0), -lows[seen].min(axis=0)))
    smoothings = [reach**share / _floored(magnitudes) ** (1 - share) for share in _SMOOTHINGS]
    smoothed = min((best_with(each / np.median(each)) for each in smoothings), key=lambda pair: pair[1].sum())
    grid, total = smoothed if smoothed[1].sum() < _WORTH_SMOOTHING * plain[1].sum() else plain
    return grid, total.tolist()


def _floored(values: np.ndarray) -> np.ndarray:
    """A feature that was quiet in the sample need not stay so."""
    return np.maximum(values, 0.5 * np.median(values) + 0.01 * values.mean() + 1e-12)
