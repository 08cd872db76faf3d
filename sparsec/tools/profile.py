"""Measure where a compiled model's time goes, and how far its gain is from the one that its zeros promise."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any

import numpy as np

from sparsec import progress
from sparsec.compiler import Compiled, Plan, compile_model
from sparsec.frontend.models import Model, open_model
from sparsec.frontend.onnx.source import Source
from sparsec.options import Options
from sparsec.runtime.module import KernelTime, Module
from sparsec.tools import words
from sparsec.tools.analysis.describe import ratio
from sparsec.tools.analysis.records import Analysis, LayerAnalysis
from sparsec.tools.analyze import analyze_plan
from sparsec.tools.kernel_times import KernelProfile, NextTokenProfile, Profile
from sparsec.tools.limits import Limits, measure_limits
from sparsec.tools.next_token import NextToken
from sparsec.tools.output import OptionalPath, check_outputs, write_text
from sparsec.tools.peer import onnxruntime_call
from sparsec.tools.report import write_csv, write_page
from sparsec.tools.timing import check_seconds, time_interleaved, warn_if_unsteady
from sparsec.tools.workload import inputs_for, options_of, shapes_of
from sparsec.verify import verify

Run = list[KernelTime]

_RUNS_KEPT = 500


def profile(
    model: Model,
    *,
    inputs: Mapping[str, Any] | None = None,
    seconds: float = 3.0,
    dense: bool = True,
    trace: OptionalPath = None,
    report: OptionalPath = None,
    csv: OptionalPath = None,
    **compile_arguments: Any,
) -> Profile:
    """Compile the model with the arguments of `sparsec.compile`, and time each kernel.

    Args:
        inputs: real inputs, in place of generated ones.
        seconds: how long to measure.
        dense: also compile and time a dense module, which gives each layer's real speed-up.
        trace: a file to write one call into, which ui.perfetto.dev opens.
        report: an HTML page to write.
        csv: a file to write the kernels into.
    """
    options = options_of(compile_arguments)
    check_seconds(seconds)
    source, inputs = open_model(model, inputs, options.input_shapes)
    check_outputs(source, trace, report, csv)
    compiled, feeds, analysis = _compile(source, options, inputs)
    module = compiled.module
    runs: list[Run] = []
    dense_runs: list[Run] = []
    calls: dict[str, Callable[[], object]] = {"run": lambda: module.run(None, feeds)}
    calls["kernels"] = _recorder(module, feeds, runs)
    if dense and not all(layer.dense for layer in compiled.layers):
        plain = replace(options, format="dense", layer_formats={}, tune=False, verify=False, dump_ir=None)
        calls["dense"] = _recorder(compile_model(source, plain).module, feeds, dense_runs)
    if peer := onnxruntime_call(source, feeds, module.threads):
        calls["onnxruntime"] = peer

    progress.report("timing")
    timings = time_interleaved(calls, seconds)
    warn_if_unsteady(timings["run"])
    limits = measure_limits(module.threads) if module.target == "cpu" else None
    kernels = tuple(_kernels(runs, dense_runs, analysis.layers, limits))
    theirs = timings["onnxruntime"].median if peer else None
    real = theirs and theirs / timings["run"].median
    result = Profile(
        model=source.label,
        arch=module.arch,
        input_shapes=shapes_of(feeds),
        threads=module.threads,
        seconds=timings["run"].median,
        kernel_seconds=sum(kernel.seconds for kernel in kernels),
        onnxruntime_seconds=theirs,
        theoretical_speedup=analysis.theoretical_speedup,
        real_speedup=real,
        overhead=_overhead(analysis.theoretical_speedup, real),
        limits=limits,
        kernels=kernels,
        analysis=analysis,
        next_token=_next_token(module, feeds, analysis.layers, limits, seconds),
    )
    if trace:
        write_text(Path(trace), _trace(_middle(runs)[0]))
    if report:
        write_page(report, analysis, result)
    if csv:
        write_csv(csv, kernels)
    return result


def _compile(
    source: Source, options: Options, inputs: Mapping[str, Any] | None
) -> tuple[Compiled, Mapping[str, Any], Analysis]:
    plans: list[Plan] = []
    compiled = compile_model(source, replace(options, verify=False), inspect=plans.append)
    feeds = inputs_for(source, compiled.module, options.input_shapes, inputs)
    analysis = analyze_plan(plans.pop(), shapes_of(feeds))
    if options.verify:
        verify(source, compiled.module, feeds, weights=options.weights)
    return compiled, feeds, analysis


def _next_token(
    module: Module, feeds: Mapping[str, Any], layers: Sequence[LayerAnalysis], limits: Limits | None, seconds: float
) -> NextTokenProfile | None:
    if not (step := NextToken.after(module, feeds)):
        return None
    runs: list[Run] = []
    calls = {"run": lambda: module.run(None, step.feeds), "kernels": _recorder(module, step.feeds, runs)}
    median = time_interleaved(calls, seconds)["run"].median
    counts = ("dense_flops", "sparse_flops", "activation_bytes")
    single = [replace(x, **{name: getattr(x, name) // max(x.tokens, 1) for name in counts}) for x in layers]
    return NextTokenProfile(step.context, median, 1 / median, tuple(_kernels(runs, [], single, limits)))


def _recorder(module: Module, feeds: Mapping[str, Any], runs: list[Run]) -> Callable[[], None]:
    """Keeps an even sample of the runs, since a machine's speed drifts."""
    random, made = np.random.default_rng(0), 0

    def record() -> None:
        nonlocal made
        run, made = module.time_kernels(feeds), made + 1
        if len(runs) < _RUNS_KEPT:
            runs.append(run)
        elif (slot := random.integers(made)) < _RUNS_KEPT:
            runs[slot] = run

    return record


def _middle(runs: Sequence[Run]) -> list[Run]:
    """The third of the runs around the median. Their means add up to a call, as the kernels' medians would not."""
    ordered = sorted(runs, key=lambda run: sum(call.end - call.start for call in run))
    return ordered[len(runs) // 3 : len(runs) - len(runs) // 3]


def _times(runs: Sequence[Run]) -> Iterator[tuple[str, tuple[str, ...], float]]:
    """Each kernel's name, layers and time. Consecutive kernels that compute the same layers count as one."""
    same = [run for run in runs if [call.symbol for call in run] == [call.symbol for call in runs[0]]]
    means = np.mean([[call.end - call.start for call in run] for run in _middle(same)], axis=0).tolist()
    timed = enumerate(zip(runs[0], means, strict=True))
    for _, numbered in groupby(timed, key=lambda item: item[1][0].layers or item[0]):
        calls, times = zip(*(item for _, item in numbered), strict=True)
        yield _name(calls[0]), calls[0].layers, sum(times)


def _name(call: KernelTime) -> str:
    return words.together(call.layers) or re.sub(r"(_[0-9a-f]{8,}|_?\d+)+$", "", call.symbol) or call.symbol


def _kernels(
    runs: Sequence[Run], dense_runs: Sequence[Run], layers: Sequence[LayerAnalysis], limits: Limits | None
) -> Iterator[KernelProfile]:
    by_name = {layer.name: layer for layer in layers}
    measured = list(_times(runs))
    total = sum(seconds for *_, seconds in measured) or 1.0
    ours = _seconds_by_layer(measured, by_name)
    dense = _seconds_by_layer(list(_times(dense_runs)), by_name) if dense_runs else {}
    for name, names, seconds in measured:
        kernel = KernelProfile(name, names, seconds, seconds / total)
        if not (computed := [by_name[name] for name in names if name in by_name]) or not seconds:
            yield kernel
            continue
        # A layer may run in several kernels, apart from one another; each gets the rate of the whole.
        whole = sum(ours[layer.name] for layer in computed)
        flops = sum(layer.sparse_flops for layer in computed)
        moved = sum(layer.bytes + layer.activation_bytes for layer in computed)
        theoretical = ratio(sum(layer.dense_flops for layer in computed), flops)
        real = sum(dense.get(layer.name, 0.0) for layer in computed) / whole or None
        yield replace(
            kernel,
            format=computed[0].format,
            flops_per_second=flops / whole,
            bytes_per_second=moved / whole,
            share_of_limit=limits.least_seconds(flops, moved) / whole if limits else None,
            theoretical_speedup=theoretical,
            real_speedup=real,
            overhead=_overhead(theoretical, real),
        )


def _seconds_by_layer(
    measured: Sequence[tuple[str, tuple[str, ...], float]], layers: Mapping[str, LayerAnalysis]
) -> dict[str, float]:
    """Merged layers share their kernel's time by their size, since two modules need not merge the same ones."""
    times = dict.fromkeys(layers, 0.0)
    for _, names, seconds in measured:
        sizes = {name: layers[name].dense_flops or 1 for name in names if name in layers}
        for name, size in sizes.items():
            times[name] += seconds * size / sum(sizes.values())
    return times


def _overhead(theoretical: float, real: float | None) -> float | None:
    return theoretical / real - 1 if real else None


def _trace(run: Run) -> str:
    """In the Trace Event format, whose times are microseconds. The steps of a loop are drawn as one."""
    ends = accumulate(run, lambda end, call: max(end, call.start) + call.end - call.start, initial=0.0)
    events = [
        {
            "name": _name(call),
            "cat": "layer" if call.layers else "operator",
            "ph": "X",
            "ts": 1e6 * max(call.start, before),
            "dur": 1e6 * (call.end - call.start),
            "pid": 1,
            "tid": 1,
            "args": {"kernel": call.symbol},
        }
        for call, before in zip(run, ends, strict=False)
    ]
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}, indent=1)
