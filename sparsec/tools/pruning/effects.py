"""Run a model in onnxruntime, to learn how strong each layer's inputs are and how far pruning moved the outputs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sparsec import progress
from sparsec.errors import InputError
from sparsec.frontend.onnx.source import Port, Source
from sparsec.tools.pruning.weights import Weight
from sparsec.verify import generate_inputs
from sparsec.verify.reference import Feeds, Reference, Unavailable

_ITEMS_AT_ONCE = 8  # every layer's input is held for this many


@dataclass(frozen=True)
class Drift:
    """How far one output moved."""

    output: str
    relative_error: float  # the length of the change over the length of the original
    cosine: float
    largest_change: float


def split_batch(source: Source, inputs: Mapping[str, Any]) -> list[Feeds]:
    """The calibration inputs, in batches that the model takes and that fit in memory."""
    names = [port.name for port in source.inputs]
    need = f"the calibration inputs must be one array for each of {', '.join(names)}"
    if not isinstance(inputs, Mapping):
        raise InputError(need)
    if unknown := [name for name in inputs if name not in names]:
        raise InputError(f"{need}, but have {unknown[0]!r}")
    if missing := [name for name in names if name not in inputs]:
        raise InputError(f"{need}, but lack {', '.join(map(repr, missing))}")
    feeds = {port.name: _calibration_array(port, inputs[port.name]) for port in source.inputs}
    _check_named_sizes(source, feeds)
    if not any(array.size for array in feeds.values()):
        raise InputError("the calibration inputs are empty")
    declared = {port.shape[0] if port.shape and len(port.shape) > 1 else 0 for port in source.inputs}
    given = {array.shape[:1] for array in feeds.values()}
    if len(declared) != 1 or len(given) != 1 or declared == {0} or given == {()}:
        return [feeds]
    (batch,), ((items,),) = declared, given
    step = batch if isinstance(batch, int) else _ITEMS_AT_ONCE
    return [{name: array[start : start + step] for name, array in feeds.items()} for start in range(0, items, step)]


def _calibration_array(port: Port, given: Any) -> np.ndarray:
    """The first axis may hold any number of items."""
    subject = f"the calibration input {port.name!r}"
    try:
        array = np.asarray(given, port.dtype, order="C")
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{subject} is not an array of numbers: {error}") from error
    if port.shape is not None and array.ndim != len(port.shape):
        raise InputError(f"{subject} has {array.ndim} axes, and the model takes {len(port.shape)}: {list(port.shape)}")
    for axis, (size, wanted) in enumerate(zip(array.shape, port.shape or (), strict=False)):
        if isinstance(wanted, int) and size != wanted and (axis or not wanted or size % wanted):
            raise InputError(f"{subject} has {size} along axis {axis}, and the model takes {wanted}")
    return array


def _check_named_sizes(source: Source, feeds: Feeds) -> None:
    """A size of 1 may broadcast."""
    first: dict[str, tuple[str, int]] = {}
    for port in source.inputs:
        for axis, (size, label) in enumerate(zip(feeds[port.name].shape, port.shape or (), strict=False)):
            if isinstance(label, str) and size != 1 and first.setdefault(label, (port.name, size))[1] != size:
                raise InputError(
                    f"the calibration input {port.name!r} has {size} along axis {axis} ({label}), "
                    f"but {first[label][0]!r} has {first[label][1]}"
                )


def input_strengths(source: Source, weights: Sequence[Weight], batches: Sequence[Feeds]) -> dict[Weight, np.ndarray]:
    """For each layer, the root mean square of each of its input features, where those can be observed."""
    weights = [weight for weight in weights if weight.activation]
    sums: dict[Weight, Any] = dict.fromkeys(weights, 0.0)
    counts = dict.fromkeys(weights, 0)
    try:
        reference = Reference(source, [weight.activation for weight in weights])
        for done, feeds in enumerate(batches):
            progress.report("calibrating", done, len(batches))
            values = reference.run(feeds)
            for weight in weights:
                value = values[weight.activation]
                rows = np.moveaxis(value, weight.feature_axis, -1) if value.ndim > 1 else value
                rows = rows.reshape(-1, rows.shape[-1])
                sums[weight] += np.square(rows, dtype=np.float64).sum(axis=0)
                counts[weight] += len(rows)
    except Unavailable as reason:
        raise InputError(f"cannot calibrate: {reason}") from reason
    for weight in weights:
        if not np.isfinite(sums[weight]).all():
            raise InputError(f"the calibration inputs give NaN or infinity before the layer {weight.name!r}")
    return {weight: np.sqrt(sums[weight] / max(counts[weight], 1)).astype(np.float32) for weight in weights}


def measure_drift(before: Source, after: Source, feeds: Feeds | None) -> Iterator[Drift]:
    """Raises `Unavailable` or `InputError` when onnxruntime cannot run the model."""
    reference = Reference(before)
    answers: list[dict[str, np.ndarray]] = []

    def attempt(feeds: Feeds) -> None:
        try:
            answers.append(reference.run(feeds))
        except Unavailable as reason:
            raise InputError(str(reason)) from reason

    if feeds is None:
        feeds = generate_inputs(before, trial=attempt)
    else:
        attempt(feeds)
    for name, moved in Reference(after).run(feeds).items():
        original = answers[-1][name]
        if original.shape == moved.shape and original.dtype.kind in "fiub":
            finite = np.isfinite(original) & np.isfinite(moved)
            yield _drift(name, original[finite].astype(np.float64), moved[finite].astype(np.float64))


def _drift(name: str, old: np.ndarray, new: np.ndarray) -> Drift:
    change, old_length, new_length = (float(np.linalg.norm(vector)) for vector in (new - old, old, new))
    if not change:
        return Drift(name, 0.0, 1.0, 0.0)
    cosine = float(old @ new) / (old_length * new_length) if old_length and new_length else 0.0
    return Drift(name, change / (old_length or change), cosine, float(np.abs(new - old).max()))
