"""What to expect of a module that gives zeros for the tokens that its mask hides."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from sparsec.errors import VerificationError


def with_hidden_zeroed(
    module: Any, feeds: Mapping[str, np.ndarray], got: Mapping[str, np.ndarray], want: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """The reference's outputs, with zeros for each token whose row is zero in the module's.

    Which those are is the module's own word, so a mask among the inputs must mark exactly them.
    """
    expected, padding = dict(want), getattr(module, "padding", None)
    for position, axis in padding.zeroed if padding else ():
        name = module.get_outputs()[position].name
        if name not in want or got[name].shape != want[name].shape:
            continue
        features = tuple(at for at in range(1, got[name].ndim) if at != axis)
        hidden = ~got[name].any(features, keepdims=True)
        also_zero = ~want[name].any(features, keepdims=True)
        if not _is_marked(hidden.ravel(), also_zero.ravel(), feeds):
            raise VerificationError(f"the output {name!r} is zero for tokens that the mask does not mark as padding")
        expected[name] = np.where(hidden, np.zeros((), want[name].dtype), want[name])
    return expected


def _is_marked(hidden: np.ndarray, unknown: np.ndarray, feeds: Mapping[str, np.ndarray]) -> bool:
    """By one value, whichever it is. Padding may also be given in other ways, such as by lengths."""
    marks = [array.ravel() for name, array in feeds.items() if "mask" in name.lower() and array.size == hidden.size]
    sure = hidden & ~unknown
    if not sure.any() or not marks:
        return True
    return any(np.array_equal((mark == mark[sure][0]) | unknown, hidden | unknown) for mark in marks)
