"""How far rounding alone can move an output. An ill-conditioned model has no exact answer to match."""

import functools

import numpy as np

from sparsec.verify.reference import Feeds, Reference, Unavailable

_LAST_PLACES = 2.0**-20  # a few units in the last place of fp32
_STIR = 2.0**-11  # enough to change how a large inner value is rounded
_MARGIN = 8
_MOST_INNER = 0.01  # of the output's magnitude


def noise_of(reference: Reference, feeds: Feeds, name: str, want: np.ndarray) -> float:
    """The larger of what rounding the inputs does, and what rounding inside the model does."""
    move = functools.partial(_move, reference, feeds, name, want)
    try:
        with np.errstate(all="ignore"):
            outer = np.median([np.abs(move(seed, _LAST_PLACES)).max() for seed in range(3)])
            # Opposite steps cancel, except for rounding. The quantile leaves out the few that cross a jump.
            inner = np.quantile(np.abs(move(0, _STIR) + move(0, -_STIR)), 0.9)
    except Unavailable:
        return 0.0
    magnitude = np.median(np.abs(want[np.isfinite(want)]))
    return float(max(_MARGIN * outer, min(_MARGIN * inner, _MOST_INNER * magnitude)))


def chaos_of(reference: Reference, feeds: Feeds, name: str, want: np.ndarray) -> float:
    """The relative RMS error that rounding the inputs causes."""
    try:
        with np.errstate(all="ignore"):
            moved = np.linalg.norm(_move(reference, feeds, name, want, 0, _LAST_PLACES))
            return float(moved / np.linalg.norm(want[np.isfinite(want)].astype(np.float64)))
    except Unavailable:
        return 0.0


def _move(reference: Reference, feeds: Feeds, name: str, want: np.ndarray, seed: int, step: float) -> np.ndarray:
    """How the output changes when the inputs do by so much of themselves. Masks and sizes stay as they are."""
    free = {key: x for key, x in feeds.items() if x.dtype == np.float32 and not np.array_equal(x, np.round(x))}
    if not free or want.dtype.kind != "f" or not np.isfinite(want).any():
        raise Unavailable
    random = np.random.default_rng(seed)
    nudged = {key: np.array(x * (1 + step * random.uniform(-1, 1, x.shape)), x.dtype) for key, x in free.items()}
    moved = reference.run({**feeds, **nudged})[name]
    if moved.shape != want.shape:
        raise Unavailable
    return np.nan_to_num(moved.astype(np.float64) - want, nan=0, posinf=0, neginf=0)
