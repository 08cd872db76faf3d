"""How far a quantised model's answer moves when only its rounding errors change.

A value on the edge between two levels falls either way, which moves others across their edges in the next layer.
After enough layers, two right answers differ by as much as each does from the model before it was quantised.
"""

import numpy as np

from sparsec.frontend.onnx.source import Source
from sparsec.verify.reference import Feeds, Reference, Unavailable

_NUDGE = 2.0**-14  # far less than a level, yet sure to move some value across an edge
_LARGEST_NUDGED = 1 << 16
_MARGIN = 3
_MOST_EXCUSED = 0.7  # unrelated answers of one size differ by 1.4


def excusable_rms(source: Source, feeds: Feeds, name: str, want: np.ndarray) -> float:
    """A relative RMS error, from running the reference with its scales and biases moved very slightly."""
    random = np.random.default_rng(0)
    nudged = {
        key: np.array(array * random.uniform(1 - _NUDGE, 1 + _NUDGE, array.shape), np.float32)
        for key, array in source.constants.items()
        if isinstance(array, np.ndarray) and array.dtype == np.float32 and array.size <= _LARGEST_NUDGED
        if not np.array_equal(array * 256, np.round(array * 256))  # masks, exponents and factors of sizes stay
    }
    try:
        moved = Reference(source, constants=nudged).run(feeds)[name]
    except Unavailable:
        return 0.0
    if moved.shape != want.shape:
        return 0.0
    finite = np.isfinite(moved) & np.isfinite(want)
    ours, theirs = moved[finite].astype(np.float64), want[finite].astype(np.float64)
    return min(_MARGIN * float(np.linalg.norm(ours - theirs) / (np.linalg.norm(theirs) + 1e-30)), _MOST_EXCUSED)
