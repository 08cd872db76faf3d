from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from sparsec.cli import flags, terminal
from sparsec.tools import words

if TYPE_CHECKING:
    from sparsec.tools.benchmark import Benchmark, Case, NextTokenCase

_NO_GAIN = 1.2


def benchmark(
    model: flags.Model,
    module: Annotated[
        Path | None, Argument(metavar="[MODULE]", help="Its compiled module. The default is to compile it now.")
    ] = None,
    input_shapes: flags.InputShapeCases = None,
    inputs: flags.Inputs = None,
    threads: Annotated[
        str | None,
        Option(metavar="N[,N...]", help="Thread counts. The default is the cores that this process may use."),
    ] = None,
    seconds: flags.Seconds = 3.0,
    no_memory: Annotated[bool, Option("--no-memory", help="Do not measure memory and start-up time.")] = False,
    target: flags.Target = "cpu",
    arch: flags.Arch = None,
    format: flags.Format = "auto",
    layer_format: flags.LayerFormat = None,
    no_fuse: flags.NoFuse = False,
    tune: flags.Tune = False,
    tune_budget: flags.TuneBudget = None,
    weights: flags.Weights = None,
    precision: flags.Precision = None,
    skip_padding: flags.SkipPadding = False,
    sparse_inputs: flags.SparseInputs = None,
    no_verify: flags.NoVerify = False,
    csv: flags.Csv = None,
    json: flags.Json = False,
    debug: flags.Debug = False,
) -> None:
    """Time a model beside onnxruntime.

    \b
    Example:
      sparsec benchmark model.onnx model.sparsec --threads 1,4 \\
        --input-shapes input_ids:1x32 --input-shapes input_ids:8x128
    """
    arguments = flags.compile_arguments(locals())
    arguments["input_shapes"] = [flags.parse_shapes([text]) for text in input_shapes or ()]
    arguments["threads"] = None if threads is None else flags.parse_counts("--threads", threads)
    with terminal.showing_progress():
        from sparsec.tools.benchmark import benchmark

        source, feeds = flags.with_inputs(model, inputs)
        result = benchmark(source, module, inputs=feeds, seconds=seconds, memory=not no_memory, csv=csv, **arguments)
    if json:
        terminal.print_json(result)
        return
    for case in result.cases:
        _print_case(case)
    _print_sizes(result)
    timed: list[Case | NextTokenCase] = [*result.cases, *(case.next_token for case in result.cases if case.next_token)]
    if all(case.speedup and case.speedup < _NO_GAIN for case in timed):
        terminal.bullets(["There is little or no gain. `sparsec analyze` says why, and what would help."])
    terminal.wrote(csv)


def _print_case(case: "Case") -> None:
    shapes, threads = words.shapes(case.input_shapes), words.count(case.threads, "thread")
    terminal.paragraph(f"{'The prompt, ' * bool(case.next_token)}{shapes}, on {threads}:")
    _print_times(case, "items/s", case.items_per_second, case.onnxruntime_items_per_second)
    if token := case.next_token:
        terminal.paragraph(f"The next token, after {token.context:,}:")
        _print_times(token, "tokens/s", token.tokens_per_second, token.onnxruntime_tokens_per_second)


def _print_times(case: "Case | NextTokenCase", unit: str, ours: float, theirs: float | None) -> None:
    runtimes = {"sparsec": (case.sparsec, ours, case.speedup), "onnxruntime": (case.onnxruntime, theirs, None)}
    rows = [
        [
            name,
            *map(words.duration, (timing.median, timing.p95, timing.p99)),
            words.figure(rate),
            f"{timing.runs:,}",
            words.times(speedup) if speedup else "",
        ]
        for name, (timing, rate, speedup) in runtimes.items()
        if timing and rate is not None
    ]
    terminal.table(["", ">median", ">p95", ">p99", f">{unit}", ">runs", ">speed-up"], rows)
    print()


def _print_sizes(result: "Benchmark") -> None:
    rows = [
        [name, words.size(size)]
        + ([words.size(memory.peak_bytes), words.duration(memory.first_answer_seconds)] if memory else ["", ""])
        for name, size, memory in (
            ("sparsec", result.file_bytes, result.memory),
            ("onnxruntime", result.onnx_file_bytes, result.onnxruntime_memory),
        )
    ]
    columns = 4 if result.memory or result.onnxruntime_memory else 2
    terminal.table(["", ">files", ">peak memory", ">first answer"][:columns], [row[:columns] for row in rows])
