from typing import TYPE_CHECKING, Annotated

from typer import Option

from sparsec.cli import flags, layers, terminal
from sparsec.tools import words

if TYPE_CHECKING:
    from sparsec.tools.analysis.records import Analysis, LayerAnalysis


def analyze(
    model: flags.Model,
    what_if: Annotated[
        list[str] | None, Option(metavar="PRUNING", help="Predict a pruning: 0.9, 2:4 or 4x4@0.9. Repeat it for more.")
    ] = None,
    formats: Annotated[bool, Option("--formats", help="List each layer's bytes and time in every format.")] = False,
    target: flags.Target = "cpu",
    arch: flags.Arch = None,
    input_shapes: flags.InputShapes = None,
    format: flags.Format = "auto",
    layer_format: flags.LayerFormat = None,
    no_fuse: flags.NoFuse = False,
    threads: flags.Threads = None,
    weights: flags.Weights = None,
    precision: flags.Precision = None,
    skip_padding: flags.SkipPadding = False,
    sparse_inputs: flags.SparseInputs = None,
    report: flags.Report = None,
    csv: flags.Csv = None,
    unfold: flags.Unfold = False,
    json: flags.Json = False,
    debug: flags.Debug = False,
) -> None:
    """Show a model's zeros and predicted gain, without compiling.

    \b
    Example:
      sparsec analyze model.onnx --what-if 0.9 --what-if 2:4 --report report.html
    """
    arguments = flags.all_compile_arguments(locals())
    with terminal.showing_progress():
        from sparsec.tools.analyze import analyze

        result = analyze(model, what_if=what_if or (), report=report, csv=csv, **arguments)
    if json:
        terminal.print_json(result)
        return
    if result.layers:
        grouped = layers.groups(result.layers, lambda x: (x.shape, x.pattern, x.format, x.tokens), unfold)
        _print_layers(grouped)
        for name, group in grouped if formats else ():
            _print_formats(name, group)
        _print_totals(result)
    terminal.bullets(result.advice)
    terminal.wrote(report, csv)


def _print_layers(grouped: list[tuple[str, list["LayerAnalysis"]]]) -> None:
    layers.print_table(
        ["layer", ">shape", ">zeros", "pattern", ">longest row"],
        grouped,
        lambda group: [
            words.shape(group[0].shape),
            layers.zeros([layer.sparsity for layer in group]),
            group[0].pattern,
            f"{max(layer.row_imbalance for layer in group):.1f}x mean",
        ],
    )
    print()
    layers.print_table(
        ["layer", "format", "next best", ">bytes", ">index", ">time"],
        grouped,
        lambda group: [
            group[0].format,
            group[0].runner_up or "",
            words.size(sum(layer.bytes for layer in group)),
            f"{sum(layer.index_bytes for layer in group) / max(sum(layer.bytes for layer in group), 1):.0%}",
            words.duration(sum(layer.seconds for layer in group)),
        ],
        lambda layer: layer.reason,
    )
    print()


def _print_formats(name: str, group: list["LayerAnalysis"]) -> None:
    terminal.paragraph(name if len(group) == 1 else f"{group[0].name}, the first of {len(group)}")
    rows = [
        [cost.format, "", "", "", cost.refusal or ""]
        if cost.bytes is None or cost.index_bytes is None or cost.seconds is None
        else [cost.format, words.size(cost.bytes), words.size(cost.index_bytes), words.duration(cost.seconds), ""]
        for cost in group[0].formats
    ]
    terminal.table(["format", ">bytes", ">overhead", ">time", "refusal"], rows, wrapping="refusal")
    print()


def _print_totals(result: "Analysis") -> None:
    terminal.paragraph(
        f"{words.zeros(result.sparsity)} zeros in {words.count(len(result.layers), 'layer')}. "
        f"For {words.shapes(result.input_shapes)}, {words.predicted_for(result.arch)}:"
    )
    work = words.flops(result.dense_flops), words.flops(result.sparse_flops), words.times(result.theoretical_speedup)
    size = words.size(result.dense_bytes), words.size(result.bytes), words.times(result.effective_compression)
    time = words.duration(result.dense_seconds), words.duration(result.seconds), words.times(result.predicted_speedup)
    rows = [
        ["work", *work, "the theoretical speed-up"],
        ["weights", *size, f"{words.times(result.theoretical_compression)} in theory"],
        ["time", *time, "the predicted speed-up"],
    ]
    terminal.table(["", ">dense", ">sparse", ">gain", ""], rows)
    if token := result.next_token:
        print()
        terminal.paragraph(
            f"That is the prompt. The next token, after {token.context:,}, is predicted to take "
            f"{words.duration(token.seconds)}: {words.figure(token.tokens_per_second)} tokens a second. "
            f"It reads the weights and {words.size(token.cache_bytes)} of cache."
        )
    if result.what_if:
        print()
        rows = [
            [
                x.pattern,
                words.zeros(x.sparsity),
                words.size(x.bytes),
                words.duration(x.seconds),
                words.times(x.predicted_speedup),
            ]
            for x in result.what_if
        ]
        terminal.table(["what if", ">zeros", ">weights", ">time", ">speed-up"], rows)
