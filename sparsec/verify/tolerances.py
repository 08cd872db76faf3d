"""How far an answer may be from the reference, and how far it is."""

from dataclasses import dataclass

import numpy as np

from sparsec.verify.uses import Uses

# An element may be off by the first fraction of itself, plus the second of the output's typical magnitude.
_BY_TYPE = {"float32": (1e-3, 3e-4), "float16": (1e-2, 2e-2), "bfloat16": (5e-2, 1e-1)}
# Where values are rounded on the way, single elements say little. These bound the relative RMS error instead.
_BY_NARROWING = {"fp16": 0.02, "bf16": 0.1, "int8": 0.3}
_BY_PRECISION = {32: 0.0, 16: 0.05, 8: 0.3}
_SHALLOW_QUANTISED, _DEEP_QUANTISED = 0.02, 0.15
_SHALLOW_ROUNDINGS = 6

_ROUNDING = ("QuantizeLinear", "DynamicQuantize", "QLinear", "QGemm", "QAttention", "QEmbed", "MatMulNBits")
_CHOOSING = {"ArgMax", "ArgMin", "TopK", "Round", "Floor", "Ceil", "Sign", "Greater", "Less", "NonMaxSuppression"}
_TIES = 0.02  # the share of such choices that rounding may flip
_SENTINEL = 1e8  # larger values are masks, and no measure of an output's magnitude


@dataclass(frozen=True)
class Difference:
    """One output against the reference."""

    name: str
    error: float  # the largest of any element
    tolerance: float  # what the element that is furthest out was allowed
    relative_rms: float
    passed: bool
    detail: str = ""  # where and how it differs, also when that is excused
    compared: int = 0  # elements; those that are NaN in the reference are not
    tie: bool = False  # it passed only as a choice between values that are nearly equal


class Tolerances:
    def __init__(self, uses: Uses, weights: str | None, precision: int = 32) -> None:
        source = uses.source
        types = {port.dtype for port in (*source.inputs, *source.outputs)}
        types |= uses.cast_types
        computed_with = (name for node in uses.nodes if node.op_type != "Cast" for name in node.input)
        types |= {str(source.constants[name].dtype) for name in computed_with if name in source.constants}
        self._rtol, self._atol = _BY_TYPE[next((name for name in ("bfloat16", "float16") if name in types), "float32")]
        roundings = sum(node.op_type.startswith(_ROUNDING) for node in uses.nodes)
        self.quantised = roundings > 0
        self._rms = max(_BY_NARROWING.get(weights or "", 0.0), _BY_PRECISION[precision])
        asked = [f"weights={weights!r}"] * bool(weights) + [f"precision={precision}"] * (precision < 32)
        self.narrowing = " with ".join(asked)  # the options that change the answers
        if self.quantised:
            self._rms = max(self._rms, _SHALLOW_QUANTISED if roundings <= _SHALLOW_ROUNDINGS else _DEEP_QUANTISED)
        self._choosing = bool(uses.operators & _CHOOSING)
        self._steps = {
            node.output[0]: float(np.abs(source.constants[node.input[1]]).max(initial=0))
            for node in source.nodes
            if node.op_type == "DequantizeLinear" and isinstance(source.constants.get(node.input[1]), np.ndarray)
        }

    def compare(self, name: str, got: np.ndarray, want: np.ndarray, noise: float = 0.0, rms: float = 0.0) -> Difference:
        """`noise` is an error that the reference itself cannot rule out, and `rms` a relative one."""
        got, want = np.asarray(got), np.asarray(want)
        if (got.dtype, got.shape) != (want.dtype, want.shape):
            detail = f"it is {got.dtype}{list(got.shape)}, not {want.dtype}{list(want.shape)}"
            return Difference(name, np.inf, 0.0, np.inf, False, detail)
        if want.size == 0:
            return Difference(name, 0.0, 0.0, 0.0, True)
        whole = want.dtype.kind in "biu"
        ours, theirs = got.astype(np.float64).ravel(), want.astype(np.float64).ravel()
        with np.errstate(all="ignore"):
            error = np.nan_to_num(np.abs(ours - theirs), nan=np.inf, posinf=np.inf)
        if whole:
            error = np.maximum(error, (got != want).ravel())  # float64 cannot tell large integers apart
        # A skipped zero weight does not spread a NaN, so a NaN in the reference binds nothing.
        undefined = np.isnan(theirs)
        error[undefined | (ours == theirs) & np.isinf(theirs)] = 0
        ordinary = np.abs(theirs) < _SENTINEL
        if 4 * ordinary.sum() < ordinary.size and not theirs[ordinary].any():
            ordinary = np.isfinite(theirs)
        magnitude = _rms(theirs[ordinary])
        relative = _rms(error[ordinary]) / magnitude if magnitude else (np.inf if error.any() else 0.0)

        if whole:
            allowed = np.full(error.shape, float(self.quantised and want.dtype.itemsize <= 2 and want.dtype != bool))
        else:
            floor = max(self._atol * magnitude, 1e-3 * self._atol, 1.001 * self._steps.get(name, 0), noise)
            allowed = floor + self._rtol * np.abs(np.where(np.isfinite(theirs), theirs, 0))
        worst = int(np.argmax(error - allowed))
        wrong = int((error > allowed).sum())
        passed, tie, detail = not wrong, False, ""
        if wrong:
            at = [int(index) for index in np.unravel_index(worst, want.shape)]
            detail = (
                f"{wrong:,} of {want.size:,} values differ; at {at} it is {ours[worst]:.7g}, not {theirs[worst]:.7g}"
            )
            if whole and self._choosing:
                tie = wrong <= max(_TIES, 2 * self._rms) * want.size or (self._rms > 0 and wrong == 1)
            passed = tie or (0 < relative <= max(self._rms, rms) and not (error > allowed)[~ordinary].any())
            if self.narrowing and not passed:
                detail += f"; its relative RMS error is {relative:.2g}, and {self.narrowing} allows {self._rms:g}"
        compared = int(want.size - undefined.sum())
        return Difference(name, float(error.max()), float(allowed[worst]), relative, passed, detail, compared, tie)


def _rms(values: np.ndarray) -> float:
    with np.errstate(over="ignore"):
        return float(np.sqrt(np.mean(np.square(values)))) if values.size else 0.0
