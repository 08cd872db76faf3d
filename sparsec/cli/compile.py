import time
from pathlib import Path
from typing import Annotated

from typer import Option

from sparsec.cli import flags, layers, terminal
from sparsec.cli.verify import print_verification
from sparsec.options import Options
from sparsec.runtime.module import Module
from sparsec.runtime.storage import check_destination
from sparsec.tools import words
from sparsec.tools.output import check_outputs


def compile(
    model: flags.Model,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="DIR", help="The default is NAME.sparsec, in this folder.")
    ] = None,
    target: flags.Target = "cpu",
    arch: flags.Arch = None,
    input_shapes: flags.InputShapes = None,
    format: flags.Format = "auto",
    layer_format: flags.LayerFormat = None,
    no_fuse: flags.NoFuse = False,
    tune: flags.Tune = False,
    tune_budget: flags.TuneBudget = None,
    rpc: flags.Rpc = None,
    threads: flags.Threads = None,
    weights: flags.Weights = None,
    precision: flags.Precision = None,
    skip_padding: flags.SkipPadding = False,
    sparse_inputs: flags.SparseInputs = None,
    no_verify: flags.NoVerify = False,
    inputs: flags.Inputs = None,
    standalone: Annotated[
        bool, Option("--standalone", help="Add what Python and C need to run it without sparsec.")
    ] = False,
    dump_ir: flags.DumpIr = None,
    report: flags.Report = None,
    csv: flags.Csv = None,
    unfold: flags.Unfold = False,
    json: flags.Json = False,
    debug: flags.Debug = False,
) -> None:
    """Compile a model into a module, and check its answers.

    \b
    Example:
      sparsec compile model.onnx
      sparsec compile hf:sentence-transformers/all-MiniLM-L6-v2
      sparsec compile model.onnx --input-shapes input_ids:1x128 -o fixed.sparsec
    """
    options = Options(**flags.all_compile_arguments(locals()))
    folder = output or Path(f"{flags.stem_of(model)}.sparsec")
    check_destination(folder)
    start = time.perf_counter()
    with terminal.showing_progress():
        from sparsec.compiler import compile_model
        from sparsec.frontend.models import open_model
        from sparsec.tools.analyze import Analysis, analyze_plan
        from sparsec.tools.report import write_csv, write_page

        source, _ = open_model(model, shapes=options.input_shapes)
        check_outputs(source, report, csv)
        analyses: list[Analysis] = []
        compiled = compile_model(
            source,
            options,
            flags.read_source_inputs(inputs, source),
            inspect=lambda plan: analyses.append(analyze_plan(plan)) if report else None,
        )
        module = compiled.module
        module.save(folder, standalone=standalone)
        if report:
            write_page(report, analyses[0])
        if csv:
            write_csv(csv, module.layers)
    seconds = time.perf_counter() - start
    if json:
        sizes = {"bytes": module.nbytes, "onnx_bytes": source.file_bytes}
        ports = {"inputs": module.get_inputs(), "outputs": module.get_outputs()}
        summary = {"output": str(folder), "target": module.target, "arch": module.arch, "seconds": seconds}
        terminal.print_json(
            summary
            | sizes
            | ports
            | {"layers": module.layers, "padding": module.padding, "verification": compiled.report}
        )
        return
    _print_layers(module, unfold)
    if padding := module.padding:
        terminal.paragraph(f"Padding is {'skipped' if padding.skipped else 'computed'}: {padding.reason}.")
    if compiled.report and not compiled.report.skipped:
        print_verification(compiled.report)
    terminal.paragraph(
        f"Wrote {folder} for {module.arch} in {words.duration(seconds)}: {words.size(module.nbytes)}, "
        f"against the ONNX file's {words.size(source.file_bytes)}."
    )
    terminal.wrote(report, csv)
    if module.layers and all(layer.dense for layer in compiled.layers):
        terminal.paragraph("Every layer is stored dense. `sparsec analyze` says what would make this model faster.")


def _print_layers(module: Module, unfold: bool) -> None:
    if not module.layers:
        terminal.paragraph("The model has no product with a constant weight, and so nothing to store sparsely.")
        return
    layers.print_table(
        ["layer", ">shape", ">zeros", "format", "fused", ">bytes"],
        layers.groups(module.layers, lambda layer: (layer.shape, layer.format, layer.fused), unfold),
        lambda group: [
            words.shape(group[0].shape),
            layers.zeros([layer.sparsity for layer in group]),
            group[0].format,
            " ".join(group[0].fused),
            words.size(sum(layer.bytes for layer in group)),
        ],
        lambda layer: layer.reason,
        wrapping="fused",
    )
    print()
