"""Recognise the weights that a formula gave and training did not. Pruning those only ruins the signal."""

import numpy as np

_ROWS_TRIED = 64
_SHORTEST_WAVE = 32
_PEAK_BINS = 5  # a window spreads one frequency over so many


def fixed_kind(matrix: np.ndarray) -> str | None:
    """Of [outputs, inputs]. An inverse transform has its waves and filters along the other axis."""
    for lines in (matrix, matrix.T):
        sample = np.nan_to_num(lines[:: max(len(lines) // _ROWS_TRIED, 1)].astype(np.float64))
        sample = sample[sample.any(axis=1)]
        if len(sample) >= 4 and _are_filters(sample):
            return "fixed filterbank"
        if len(sample) >= 4 and _are_waves(sample):
            return "fixed Fourier basis"
    return None


def _are_filters(lines: np.ndarray) -> bool:
    """Each is one short run of positive values, and the runs move along from line to line."""
    used = lines != 0
    runs = np.count_nonzero(np.diff(used, axis=1, prepend=False) & used, axis=1)
    starts = np.diff(used.argmax(axis=1))
    return bool((lines >= 0).all() and (runs == 1).all() and used.mean() < 0.5 and (starts >= 0).all())


def _are_waves(lines: np.ndarray) -> bool:
    """Nearly all have their energy at one frequency, and not at the same one."""
    if lines.shape[1] < _SHORTEST_WAVE:
        return False
    power = np.abs(np.fft.rfft(lines)) ** 2
    peaks = np.sort(power)[:, -_PEAK_BINS:].sum(axis=1) / power.sum(axis=1)
    return bool(np.mean(peaks > 0.85) > 0.9 and len(set(power.argmax(axis=1))) >= 4)
