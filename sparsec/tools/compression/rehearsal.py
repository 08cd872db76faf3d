"""How fast a classifier's score falls with its divergence, found without running any model.

A loss of 1% is a few examples, and so mostly luck. A model's errors are therefore magnified until many answers
change, and the score of those answers is taken. The errors get random signs, which evens out more of the luck.
"""

import math
import time

import numpy as np
import scipy.special

from sparsec.tools.compression.agreement import Output, compare
from sparsec.tools.compression.evaluation import Scored
from sparsec.verify.reference import Feeds

_DRAWS = (1.0, 0.5, 1.5) * 4  # each one's divergence, beside the one that is asked for
_FEWEST_DRAWS = 3


def rehearsed_rate(output: Output, scored: Scored, original_score: float, divergence: float, seconds: float) -> float:
    """The share of the score that is lost, over the divergence. NaN if the answers have no error to magnify."""
    random, end = np.random.default_rng(0), time.monotonic() + seconds
    lost = reached = 0.0
    for done, share in enumerate(_DRAWS):
        if done >= _FEWEST_DRAWS and time.monotonic() > end:
            break
        factors = [random.choice((-1.0, 1.0), (*each[output.name].shape[:-1], 1)) for each in scored.answers]
        for _ in range(3):  # the divergence is only roughly quadratic
            if not 0 < (found := _magnified(output, scored, factors)[1]) < math.inf:
                return math.nan
            factors = [each * math.sqrt(share * divergence / found) for each in factors]
        answers, found = _magnified(output, scored, factors)
        lost, reached = lost + (original_score - scored.rescore(answers)) / abs(original_score), reached + found
    return lost / reached


def _magnified(output: Output, scored: Scored, factors: list[np.ndarray]) -> tuple[list[Feeds], float]:
    answers: list[Feeds] = []
    for original, answer, factor in zip(scored.originals, scored.answers, factors, strict=True):
        old, new = (output.logits(each[output.name].astype(np.float64)) for each in (original, answer))
        logits = old + factor * (new - old)
        value = scipy.special.softmax(logits, axis=-1) if output.probabilities else logits
        answers.append({output.name: value.astype(original[output.name].dtype)})
    return answers, compare([output], scored.masks, scored.originals, answers).divergence
