"""Time a model beside onnxruntime, over lists of shapes and thread counts."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from sparsec import hardware, progress
from sparsec.errors import OptionError
from sparsec.frontend.models import Model, open_model
from sparsec.frontend.onnx.source import Source
from sparsec.options import Options
from sparsec.runtime.module import Module, load
from sparsec.tools.footprint import Footprint, measure_footprint
from sparsec.tools.next_token import NextToken
from sparsec.tools.output import OptionalPath, check_outputs
from sparsec.tools.peer import dense_feeds, onnxruntime_call
from sparsec.tools.report import write_csv
from sparsec.tools.timing import Timing, check_seconds, time_interleaved, warn_if_unsteady
from sparsec.tools.workload import inputs_for, options_of, shapes_of
from sparsec.verify import verify

Shapes = Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class NextTokenCase:
    context: int  # tokens before it
    sparsec: Timing  # with its cache in place
    onnxruntime: Timing | None
    speedup: float | None
    tokens_per_second: float
    onnxruntime_tokens_per_second: float | None


@dataclass(frozen=True)
class Case:
    input_shapes: Mapping[str, tuple[int, ...]]
    threads: int
    sparsec: Timing
    onnxruntime: Timing | None  # None if it cannot run the model
    speedup: float | None  # of the medians
    items_per_second: float  # an item is one entry of the first input's first axis
    onnxruntime_items_per_second: float | None
    next_token: NextTokenCase | None = None  # of a decoder, whose other figures are for the prompt


@dataclass(frozen=True)
class Benchmark:
    model: str
    arch: str
    cases: tuple[Case, ...]
    file_bytes: int
    onnx_file_bytes: int
    memory: Footprint | None  # in the first case
    onnxruntime_memory: Footprint | None


def benchmark(
    model: Model,
    module: Module | str | os.PathLike[str] | None = None,
    *,
    input_shapes: Shapes | Sequence[Shapes] | None = None,
    inputs: Mapping[str, Any] | None = None,
    threads: int | Sequence[int] | None = None,
    seconds: float = 3.0,
    memory: bool = True,
    csv: OptionalPath = None,
    **compile_arguments: Any,
) -> Benchmark:
    """Time `module`, or else the model compiled with the arguments of `sparsec.compile`, beside onnxruntime.

    Args:
        input_shapes: one set of shapes, which the compiler then fixes, or a list that one dynamic module serves.
        inputs: real inputs, in place of generated ones.
        threads: one count or a list. None means the cores that this process may use.
        seconds: how long to measure each case.
        memory: also measure a fresh process of each runtime.
        csv: a file to write the cases into.
    """
    options = options_of(compile_arguments)
    check_seconds(seconds)
    counts = [hardware.thread_count(count) for count in _listed(threads)]
    shape_sets = [replace(options, input_shapes=shapes).input_shapes for shapes in _listed(input_shapes)]
    if inputs is not None and len(shape_sets) > 1:
        raise OptionError("real inputs have one set of shapes; give either inputs or a list of shapes")
    if module is not None and replace(options, verify=True) != Options():
        raise OptionError("the module is compiled already, so the compiler's options cannot apply; leave out either")
    source, inputs = open_model(model, inputs, shape_sets[0])
    check_outputs(source, csv)

    if module is None:
        from sparsec.compiler import compile_model  # a module that exists is timed without loading TVM

        fixed = shape_sets[0] if len(shape_sets) == 1 else {}
        module = compile_model(source, replace(options, input_shapes=fixed, threads=max(counts), verify=False)).module
    elif not isinstance(module, Module):
        module = load(module)
    if {port.name for port in module.get_inputs()} != {port.name for port in source.inputs}:
        raise OptionError(f"the module was compiled from another model than {source.label}: their inputs differ")
    feeds = [inputs_for(source, module, shapes, inputs) for shapes in shape_sets]
    if options.verify:  # the time of a wrong answer means nothing
        verify(source, module, feeds[0], weights=module.narrowed_weights)

    cases: list[Case] = []
    for given in feeds:
        for count in counts:
            progress.report("timing", len(cases), len(feeds) * len(counts))
            cases.append(_time_case(source, module.with_threads(count), given, seconds))
    ours, theirs = _footprints(source, module, feeds[0], counts[0]) if memory else (None, None)
    if csv:
        write_csv(csv, cases)
    return Benchmark(source.label, module.arch, tuple(cases), module.nbytes, source.file_bytes, ours, theirs)


def _listed(value: Any) -> Sequence[Any]:
    return value or [None] if isinstance(value, list | tuple) else [value]


def _time_both(
    source: Source, module: Module, feeds: Mapping[str, Any], plain: Mapping[str, Any], seconds: float
) -> tuple[Timing, Timing | None]:
    peer = onnxruntime_call(source, plain, module.threads)
    calls = {"sparsec": lambda: module.run(None, feeds)} | ({"onnxruntime": peer} if peer else {})
    timings = time_interleaved(calls, seconds)
    warn_if_unsteady(max(timings.values(), key=lambda timing: timing.median / timing.fastest))
    return timings["sparsec"], timings.get("onnxruntime")


def _time_next_token(source: Source, module: Module, step: NextToken, seconds: float) -> NextTokenCase:
    ours, theirs = _time_both(source, module, step.feeds, step.plain_feeds(), seconds)
    speedup, their_rate = (theirs.median / ours.median, 1 / theirs.median) if theirs else (None, None)
    return NextTokenCase(step.context, ours, theirs, speedup, 1 / ours.median, their_rate)


def _time_case(source: Source, module: Module, feeds: Mapping[str, Any], seconds: float) -> Case:
    ours, theirs = _time_both(source, module, feeds, feeds, seconds)
    step = NextToken.after(module, feeds)
    next_token = _time_next_token(source, module, step, seconds) if step else None
    shapes = shapes_of(feeds)
    first = shapes[source.inputs[0].name] if source.inputs else ()
    items = first[0] if len(first) > 1 else 1
    speedup, their_rate = (theirs.median / ours.median, items / theirs.median) if theirs else (None, None)
    return Case(shapes, module.threads, ours, theirs, speedup, items / ours.median, their_rate, next_token)


def _footprints(
    source: Source, module: Module, feeds: Mapping[str, Any], threads: int
) -> tuple[Footprint | None, Footprint | None]:
    progress.report("measuring memory")
    with tempfile.TemporaryDirectory(prefix="sparsec-") as folder:
        saved, inputs, original = Path(folder, "module"), Path(folder, "inputs.npz"), source.original
        module.save(saved)
        np.savez(inputs, *dense_feeds(source, feeds).values())
        if not isinstance(original, Path):
            contents = original.SerializeToString() if isinstance(original, onnx.ModelProto) else original
            (original := Path(folder, "model.onnx")).write_bytes(contents)
        return measure_footprint(saved, inputs, threads), measure_footprint(original, inputs, threads)
