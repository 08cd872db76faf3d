"""Run a module and onnxruntime on the same inputs, and judge the difference."""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from sparsec import progress
from sparsec.errors import InputError, SparsecWarning, VerificationError
from sparsec.frontend.onnx.source import Source
from sparsec.verify import patience, sizes
from sparsec.verify.inputs import fill
from sparsec.verify.locate import Locator, Rebuild
from sparsec.verify.noise import noise_of
from sparsec.verify.padding import with_hidden_zeroed
from sparsec.verify.reference import Feeds, Reference, Unavailable
from sparsec.verify.sensitivity import excusable_rms
from sparsec.verify.tolerances import Difference, Tolerances
from sparsec.verify.uses import Uses

_NOTABLE_RMS = 0.15

Answers = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Report:
    outputs: tuple[Difference, ...] = ()  # each at its worst
    shapes: tuple[dict[str, tuple[int, ...]], ...] = ()  # of the inputs of each run
    skipped: str | None = None  # why verification could not run


def verify(
    source: Source,
    module: Any,
    inputs: Mapping[str, Any] | None = None,
    *,
    weights: str | None = None,
    rebuild: Rebuild | None = None,
) -> Report:
    """Raises `VerificationError` on a mismatch, and warns when there is nothing to compare with.

    `weights` is the narrowing that the module was compiled with. `rebuild` lets the error name the first layer
    that differs.
    """
    _check_names(source, module)
    uses = Uses(source)
    tolerances = Tolerances(uses, weights, getattr(module, "precision", 32))
    worst: dict[str, Difference] = {}
    shapes = []
    progress.report("verifying")
    try:
        reference = Reference(source, seconds=patience.SECONDS_A_RUN)
        runs = _generated(uses, module, reference) if inputs is None else _given(source, module, reference, inputs)
        for feeds, got, want in runs:
            shapes.append({name: array.shape for name, array in feeds.items()})
            expected = with_hidden_zeroed(module, feeds, got, want)
            for name in want:
                difference = tolerances.compare(name, got[name], expected[name])
                if not difference.passed:
                    noise = noise_of(reference, feeds, name, want[name])
                    rms = excusable_rms(source, feeds, name, want[name]) if tolerances.quantised else 0.0
                    difference = tolerances.compare(name, got[name], expected[name], noise, rms)
                if not difference.passed:
                    del reference, runs  # locating loads the model again
                    where = Locator(source, feeds, tolerances, rebuild).explain(name)
                    raise VerificationError(
                        f"the output {name!r} differs from onnxruntime's: {difference.detail}, for inputs of shape "
                        f"{_spell(shapes[-1])}. {where}".strip()
                    )
                worst[name] = max(difference, worst.get(name, difference), key=lambda d: (d.compared > 0, d.error))
        if not any(difference.compared for difference in worst.values()):
            raise Unavailable("onnxruntime's outputs are empty or all NaN; pass real inputs with --inputs")
    except Unavailable as reason:
        warnings.warn(f"{source.label} was not verified: {reason}", SparsecWarning, stacklevel=3)
        return Report(skipped=str(reason))
    _warn_of_excuses(list(worst.values()), tolerances.narrowing)
    return Report(tuple(worst.values()), tuple(shapes))


def _check_names(source: Source, module: Any) -> None:
    for role, ports, compiled in (
        ("inputs", source.inputs, module.get_inputs()),
        ("outputs", source.outputs, module.get_outputs()),
    ):
        theirs, ours = sorted(port.name for port in ports), sorted(port.name for port in compiled)
        if theirs != ours:
            raise VerificationError(f"the module's {role} are {ours}, and the model's {theirs}: it is another model")


def _run(source: Source, module: Any, feeds: Mapping[str, Any]) -> Answers:
    names = [port.name for port in source.outputs]
    try:
        return dict(zip(names, patience.run_module(module, names, feeds), strict=True))
    except TimeoutError:
        raise Unavailable(f"one run of the module takes more than {patience.SECONDS_A_RUN:g} s") from None


def _given(
    source: Source, module: Any, reference: Reference, inputs: Mapping[str, Any]
) -> Iterator[tuple[Feeds, Answers, Answers]]:
    got = _run(source, module, inputs)  # first, since it checks the names, shapes and casts
    feeds = {port.name: np.array(inputs[port.name], port.dtype, order="C") for port in source.inputs}
    yield feeds, got, reference.run(feeds)


def _generated(uses: Uses, module: Any, reference: Reference) -> Iterator[tuple[Feeds, Answers, Answers]]:
    """Two runs, at different sizes of every dynamic dimension that allows it."""
    declared = {port.name: port.shape for port in module.get_inputs() if port.shape is not None}
    failures: list[Exception] = []
    refusals: list[str] = []
    done: list[sizes.Shapes] = []
    for seed, first in enumerate((sizes.LARGE, sizes.SMALL)):
        for shapes in sorted(sizes.guesses(uses, declared, first), key=lambda shapes: shapes in done):
            try:
                feeds, want = _valid_inputs(uses, reference, shapes, seed)
            except (Unavailable, InputError) as error:
                failures.append(error)
                continue
            try:
                got = _run(uses.source, module, feeds)
            except InputError as error:
                refusals.append(f"{_spell(shapes)}: {error}")
                continue
            done.append(shapes)
            yield feeds, got, want
            break
    if refusals:
        message = f"the module refuses inputs that onnxruntime accepts, of shape {refusals[0]}"
        if not done:
            raise VerificationError(message)
        warnings.warn(message, SparsecWarning, stacklevel=4)
    if not done:
        raise Unavailable(f"no generated input suits it, so pass real ones with --inputs ({failures[0]})")


def _valid_inputs(uses: Uses, reference: Reference, shapes: sizes.Shapes, seed: int) -> tuple[Feeds, Answers]:
    """Ordinary values, unless the model fails or gives NaN on them."""
    runs: list[tuple[Feeds, Answers]] = []
    for mild in (False, True):
        feeds = fill(uses, shapes, seed, padded=not mild, mild=mild)
        try:
            want = reference.run(feeds)
        except Unavailable:
            if mild and not runs:
                raise
            continue
        runs.append((feeds, want))
        if not any(array.dtype.kind == "f" and np.isnan(array).any() for array in want.values()):
            break
    return runs[-1]


def _warn_of_excuses(differences: list[Difference], narrowing: str) -> None:
    """A pass that needed more than rounding to explain it is never silent."""
    if narrowing:
        error = max(difference.relative_rms for difference in differences)
        message = f"{narrowing} changes the outputs by up to {error:.2g} (relative RMS error)"
        warnings.warn(message, SparsecWarning, stacklevel=4)
        return
    for difference in differences:
        if difference.tie:
            message = f"the output {difference.name!r} is a choice that rounding can flip: {difference.detail}"
            warnings.warn(message, SparsecWarning, stacklevel=4)
        elif difference.detail and difference.relative_rms > _NOTABLE_RMS:
            message = (
                f"the output {difference.name!r} is {difference.relative_rms:.2g} from onnxruntime's (relative RMS "
                "error). Rounding alone moves this model that far, so verification could miss a fault of that size"
            )
            warnings.warn(message, SparsecWarning, stacklevel=4)


def _spell(shapes: sizes.Shapes) -> str:
    shown = [f"{name}:{'x'.join(map(str, shape))}" for name, shape in shapes.items()]
    return ",".join(shown if len(shown) <= 6 else [*shown[:5], "..."])
