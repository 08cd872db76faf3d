"""Join neighbouring steps that one step can do."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from sparsec.epilogues.affine import Bias, Scale
from sparsec.epilogues.norm import Norm
from sparsec.epilogues.step import Step


def merged(steps: Iterable[Step]) -> tuple[Step, ...]:
    result: list[Step] = []
    for step in steps:
        if result and (joined := _join(result[-1], step)):
            result[-1] = joined
        else:
            result.append(step)
    return tuple(result)


def _join(first: Step, second: Step) -> Step | None:
    if isinstance(second, Bias):
        factors, shift, label = np.ones_like(second.values), second.values, "scale"
    elif isinstance(second, Scale):
        factors, shift, label = second.factors, second.shift, second.label
    else:
        return None
    if isinstance(first, Bias) and isinstance(second, Bias):
        return Bias(first.values + shift)
    if isinstance(first, Scale):
        label = first.label if label == "scale" else label
        return Scale(first.factors * factors, first.shift * factors + shift, label)
    if isinstance(first, Norm) and label == "scale":
        return replace(first, gain=first.gain * factors, shift=first.shift * factors + shift)
    return None
