"""Decide whether an output's difference from onnxruntime is a fault, and note what could not be checked."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from sparsec.frontend.onnx.source import Source
from sparsec.verify import patience
from sparsec.verify.noise import chaos_of, noise_of
from sparsec.verify.reference import Feeds, Reference, Unavailable
from sparsec.verify.sensitivity import excusable_rms
from sparsec.verify.tolerances import Difference, Tolerances

_NOTABLE_RMS = 0.15
_MARGIN = 3  # over the distance between onnxruntime's own answers


class Judge:
    def __init__(self, source: Source, reference: Reference, tolerances: Tolerances) -> None:
        self._source, self._reference, self._tolerances = source, reference, tolerances
        self.notes: dict[str, str] = {}  # for each output that passed with less than the usual check
        self.unchecked: dict[str, Feeds] = {}  # those whose values told next to nothing, and for which inputs

    def compare(self, name: str, feeds: Feeds, got: np.ndarray, want: np.ndarray, expected: np.ndarray) -> Difference:
        """`want` is onnxruntime's answer, and `expected` the same less any padding that the module skips."""
        compare = self._tolerances.compare
        if name in self._reference.left_to_chance:
            return self._of_chance(name, got, want)
        if (difference := compare(name, got, expected)).passed and not difference.detail:
            return difference
        if not difference.passed:
            noise = noise_of(self._reference, feeds, name, want)
            rms = excusable_rms(self._source, feeds, name, want) if self._tolerances.quantised else 0.0
            difference = compare(name, got, expected, noise, rms)
        if not difference.passed and np.isfinite(difference.relative_rms):
            difference = replace(difference, passed=chaos_of(self._reference, feeds, name, want) > _NOTABLE_RMS)
        if not difference.passed:
            return self._by_other_level(name, feeds, got, want) or difference
        if difference.tie:
            self.notes[name] = f"is a choice that rounding can flip: {difference.detail}"
        elif difference.relative_rms > _NOTABLE_RMS and not self._tolerances.narrowing:
            self.unchecked.setdefault(name, feeds)
            self.notes[name] = (
                f"is {difference.relative_rms:.2g} from onnxruntime's (relative RMS error). Rounding alone moves this "
                "model that far, so verification could miss a fault of that size"
            )
        return difference

    def _of_chance(self, name: str, got: np.ndarray, want: np.ndarray) -> Difference:
        if (got.dtype, got.ndim) != (want.dtype, want.ndim):
            return self._tolerances.compare(name, got, want)
        self.notes[name] = (
            "depends on random numbers that onnxruntime cannot be given, so only its type and rank were compared"
        )
        return Difference(name, 0.0, 0.0, 0.0, True)

    def _by_other_level(self, name: str, feeds: Feeds, got: np.ndarray, want: np.ndarray) -> Difference | None:
        """None unless onnxruntime's answer with its optimisations differs too, and explains the module's."""
        try:
            other = self._optimised.run(feeds)[name]
        except Unavailable:
            return None
        compare = self._tolerances.compare
        if (apart := compare(name, other, want)).passed:
            return None
        cause = f"differs between onnxruntime's own optimisation levels ({apart.detail})"
        if (difference := compare(name, got, other)).passed:
            self.notes[name] = f"{cause}. The module agrees with the highest level"
            return difference
        difference = compare(name, got, want)
        # A quantised model's levels differ where fused kernels saturate, which says nothing of the module.
        if self._tolerances.quantised or not difference.relative_rms <= _MARGIN * apart.relative_rms < np.inf:
            return None
        self.notes[name] = (
            f"{cause}, by {apart.relative_rms:.2g} (relative RMS error). The module is {difference.relative_rms:.2g} "
            "from the lowest level, so verification could miss a fault of that size"
        )
        if difference.relative_rms > _NOTABLE_RMS:
            self.unchecked.setdefault(name, feeds)
        return replace(difference, passed=True)

    @cached_property
    def _optimised(self) -> Reference:
        return Reference(self._source, seconds=patience.SECONDS_A_RUN, optimised=True)
