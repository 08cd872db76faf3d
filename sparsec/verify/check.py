"""Run a module and onnxruntime on the same inputs, and judge the difference."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from sparsec import progress
from sparsec.errors import InputError, SparsecWarning, VerificationError
from sparsec.frontend.onnx.source import Source
from sparsec.runtime.module import has_general_programs
from sparsec.verify import patience, sizes
from sparsec.verify.draws import is_random
from sparsec.verify.inputs import fill
from sparsec.verify.judge import Judge
from sparsec.verify.locate import Locator, Rebuild
from sparsec.verify.padding import with_hidden_zeroed
from sparsec.verify.reference import Feeds, Reference, Unavailable, rounds_inputs
from sparsec.verify.tolerances import Difference, Tolerances
from sparsec.verify.uses import Uses

_HUGE = 1e8

_ROUNDING = "onnxruntime rounded the inputs of MatMulNBits to 8 bits (accuracy_level 4), as its default session does"

Answers = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Report:
    outputs: tuple[Difference, ...] = ()  # each at its worst
    shapes: tuple[dict[str, tuple[int, ...]], ...] = ()  # of the inputs of each run
    skipped: str | None = None  # why verification could not run
    notes: tuple[str, ...] = ()  # what it could check only in part, and why
    reference: str | None = None  # the arithmetic that was compared with, where the file leaves a choice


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
        reference = _reference(source)
        judge = Judge(source, reference, tolerances)
        runs = _generated(uses, module, reference) if inputs is None else _given(source, module, reference, inputs)
        for feeds, got, want in runs:
            shapes.append({name: array.shape for name, array in feeds.items()})
            expected = with_hidden_zeroed(module, feeds, got, want)
            for name in want:
                difference = judge.compare(name, feeds, got[name], want[name], expected[name])
                if not difference.passed:
                    del reference, runs, judge  # locating loads the model again
                    where = Locator(source, feeds, tolerances, rebuild).explain(name)
                    raise VerificationError(
                        f"the output {name!r} differs from {source.reference}'s: {difference.detail}, "
                        f"for inputs of shape {_spell(shapes[-1])}. {where}".strip()
                    )
                worst[name] = max(difference, worst.get(name, difference), key=lambda d: (d.compared > 0, d.error))
        if not judge.notes and not any(difference.compared for difference in worst.values()):
            raise Unavailable("onnxruntime's outputs are empty or all NaN; pass real inputs with --inputs")
    except Unavailable as reason:
        warnings.warn(f"{source.label} was not verified: {reason}", SparsecWarning, stacklevel=3)
        return Report(skipped=str(reason))
    notes = {name: f"the output {name!r} {note}" for name, note in judge.notes.items()}
    unchecked, is_shared = list(judge.unchecked.items()), not reference.left_to_chance.issuperset(worst)
    del reference, runs, judge
    for name, feeds in unchecked[:1]:  # each costs a build
        notes[name] = f"{notes[name]}. {Locator(source, feeds, tolerances, rebuild).extent(name)}".rstrip(". ")
    said = list(notes.values())
    if is_random(source) and is_shared:
        said.insert(0, f"{source.label} is random, so it was compared on one draw, which onnxruntime was given too")
    if tolerances.narrowing:
        error = max(difference.relative_rms for difference in worst.values())
        said = [f"{tolerances.narrowing} changes the outputs by up to {error:.2g} (relative RMS error)"]
    for note in said:  # a pass that needed more than rounding to explain it is never silent
        warnings.warn(note, SparsecWarning, stacklevel=3)
    return Report(
        tuple(worst.values()), tuple(shapes), notes=tuple(said), reference=_ROUNDING if rounds_inputs(source) else None
    )


def _reference(source: Source) -> Reference:
    """Some files load only with the optimisations, which fold away nodes that onnxruntime has no kernel for."""
    try:
        return Reference(source, seconds=patience.SECONDS_A_RUN)
    except Unavailable:
        return Reference(source, seconds=patience.SECONDS_A_RUN, optimised=True)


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
        return dict(zip(names, patience.run_module(module, names, feeds, is_random(source)), strict=True))
    except TimeoutError:
        raise Unavailable(f"one run of the module takes more than {patience.SECONDS_A_RUN:g} s") from None


def _given(
    source: Source, module: Any, reference: Reference, inputs: Mapping[str, Any]
) -> Iterator[tuple[Feeds, Answers, Answers]]:
    got = _run(source, module, inputs)  # first, since it checks the names, shapes and casts
    ports = [port for port in (*source.inputs, *source.overridable) if port.name in inputs]
    feeds = {port.name: np.array(inputs[port.name], port.dtype, order="C") for port in ports}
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
    if has_general_programs(module) and not (module.padding and module.padding.zeroed):  # which they would compute
        yield from _unusual(uses, module, reference, declared, done[0])


def _unusual(
    uses: Uses, module: Any, reference: Reference, declared: sizes.Declared, usual: sizes.Shapes
) -> Iterator[tuple[Feeds, Answers, Answers]]:
    """One run that should reach a general program: with initializers fed, or else with a size of 1."""
    defaults = {port.name: uses.source.constants[port.name] for port in module.get_overridable_initializers()}
    for shapes in [usual] if defaults else sizes.corners(uses, declared, usual):
        try:
            feeds, want = _valid_inputs(uses, reference, shapes, 0)
            feeds = {**feeds, **defaults}
            got = _run(uses.source, module, feeds)
        except (Unavailable, InputError):  # onnxruntime takes some sizes only for want of a check
            continue
        yield feeds, got, want
        return


def _valid_inputs(uses: Uses, reference: Reference, shapes: sizes.Shapes, seed: int) -> tuple[Feeds, Answers]:
    """Ordinary values, unless the model fails or gives NaN or huge values on them."""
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
    if _explodes(runs[-1][1]):
        feeds = {name: _calmed(array) for name, array in fill(uses, shapes, seed).items()}
        with suppress(Unavailable):
            if not _explodes(want := reference.run(feeds)):
                return feeds, want
    return runs[-1]


def _explodes(answers: Answers) -> bool:
    return any(array.dtype == np.float32 and not (np.abs(array) < _HUGE).all() for array in answers.values())


def _calmed(array: np.ndarray) -> np.ndarray:
    """A single float is taken for a factor, such as a speed. Masks and integers stay."""
    if array.dtype.kind != "f" or np.array_equal(array, np.round(array)):
        return array
    return np.ones_like(array) if array.size == 1 else array / 16


def _spell(shapes: sizes.Shapes) -> str:
    shown = [f"{name}:{'x'.join(map(str, shape))}" for name, shape in shapes.items()]
    return ",".join(shown if len(shown) <= 6 else [*shown[:5], "..."])
