from pathlib import Path
from statistics import harmonic_mean
from typing import TYPE_CHECKING, Annotated

from typer import Option

from sparsec.cli import flags, layers, terminal
from sparsec.tools import words

if TYPE_CHECKING:
    from sparsec.tools.kernel_times import KernelProfile, Profile

_ROWS_SHOWN = 25


def profile(
    model: flags.Model,
    inputs: flags.Inputs = None,
    input_shapes: flags.InputShapes = None,
    threads: flags.Threads = None,
    seconds: flags.Seconds = 3.0,
    trace: Annotated[Path | None, Option(metavar="FILE", help="Write one call for ui.perfetto.dev.")] = None,
    no_dense: Annotated[
        bool, Option("--no-dense", help="Skip the dense module that gives each layer's real speed-up.")
    ] = False,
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
    report: flags.Report = None,
    csv: flags.Csv = None,
    unfold: flags.Unfold = False,
    json: flags.Json = False,
    debug: flags.Debug = False,
) -> None:
    """Measure each kernel, and the gap to the theoretical gain.

    \b
    Example:
      sparsec profile model.onnx --threads 1 --trace trace.json
    """
    arguments = flags.all_compile_arguments(locals())
    with terminal.showing_progress():
        from sparsec.tools.profile import profile

        source, feeds = flags.with_inputs(model, inputs)
        files = {"trace": trace, "report": report, "csv": csv}
        result = profile(source, inputs=feeds, seconds=seconds, dense=not no_dense, **files, **arguments)
    if json:
        terminal.print_json(result)
        return
    if result.next_token:
        terminal.paragraph("The prompt:")
    _print_kernels(result.kernels, unfold)
    terminal.paragraph(
        "limit: the share of this machine's best GFLOP/s or GB/s, whichever is nearer. theory: dense FLOPs / sparse "
        "FLOPs. real: the gain over sparsec's dense kernel."
    )
    print()
    _print_totals(result)
    if token := result.next_token:
        print()
        rate = f"{words.duration(token.seconds)}, or {words.figure(token.tokens_per_second)} tokens a second"
        terminal.paragraph(f"The next token, after {token.context:,}, takes {rate}:")
        _print_kernels(token.kernels, unfold)
    terminal.wrote(*files.values())


def _print_kernels(kernels: tuple["KernelProfile", ...], unfold: bool) -> None:
    grouped = layers.groups(kernels, lambda kernel: kernel.format, unfold)
    if not unfold:
        grouped.sort(key=lambda item: -sum(kernel.share for kernel in item[1]))
    shown = grouped if unfold else grouped[:_ROWS_SHOWN]
    layers.print_table(["kernel", ">time", ">share", ">GFLOP/s", ">GB/s", ">limit", ">theory", ">real"], shown, _cells)
    if rest := [kernel for _, group in grouped[len(shown) :] for kernel in group]:
        print(f"and {len(rest)} more with {sum(kernel.share for kernel in rest):.0%} of the time, which --all lists")
    print()


def _cells(group: list["KernelProfile"]) -> list[str]:
    seconds = sum(kernel.seconds for kernel in group)

    def mean(field: str) -> float:
        """Over time."""
        return sum((getattr(kernel, field) or 0) * kernel.seconds for kernel in group) / seconds

    cells = [words.duration(seconds), f"{sum(kernel.share for kernel in group):.0%}"]
    if not (theoretical := [kernel.theoretical_speedup for kernel in group if kernel.theoretical_speedup]):
        return [*cells, *[""] * 5]
    rates = [words.billions(mean(field)) for field in ("flops_per_second", "bytes_per_second")]
    rates.append(f"{mean('share_of_limit'):.0%}" if mean("share_of_limit") else "")
    real = words.times(mean("real_speedup")) if mean("real_speedup") else ""
    return [*cells, *rates, words.times(harmonic_mean(min(gain, 1e9) for gain in theoretical)), real]


def _print_totals(result: "Profile") -> None:
    terminal.paragraph(
        f"A call takes {words.duration(result.seconds)} for {words.shapes(result.input_shapes)}, on "
        f"{words.count(result.threads, 'thread')}. Its kernels add up to {words.duration(result.kernel_seconds)}."
    )
    if limits := result.limits:
        rate = result.analysis.sparse_flops / result.seconds
        terminal.paragraph(
            f"That is {words.billions(rate)} GFLOP/s on non-zeros, {rate / limits.flops_per_second:.0%} of the "
            f"{words.billions(limits.flops_per_second)} that this machine reaches on a dense product. It reads "
            f"{words.billions(limits.bytes_per_second)} GB/s from memory."
        )
    print()
    rows = [["theoretical speed-up", words.times(result.theoretical_speedup), "dense FLOPs / sparse FLOPs"]]
    if result.onnxruntime_seconds and result.real_speedup and result.overhead is not None:
        theirs = f"over onnxruntime's {words.duration(result.onnxruntime_seconds)}"
        rows.append(["real speed-up", words.times(result.real_speedup), theirs])
        rows.append(["overhead factor", words.figure(result.overhead), "real = theoretical / (1 + overhead)"])
    terminal.table(["", ">", ""], rows)
