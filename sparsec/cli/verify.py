import warnings
from typing import TYPE_CHECKING

from sparsec.cli import flags, terminal
from sparsec.errors import SparsecWarning, VerificationError
from sparsec.runtime.module import Module, load
from sparsec.tools import words

if TYPE_CHECKING:
    from sparsec.frontend.onnx.source import Source
    from sparsec.verify import Report


def verify(
    model: flags.Model,
    module: flags.Module,
    inputs: flags.Inputs = None,
    threads: flags.Threads = None,
    json: flags.Json = False,
    debug: flags.Debug = False,
) -> None:
    """Compare a module's answers with onnxruntime's.

    Exits with 1 if they differ, or if they cannot be compared.

    \b
    Example:
      sparsec verify model.onnx model.sparsec --inputs in.npz
    """
    from sparsec.frontend.models import open_model
    from sparsec.verify import verify

    def rebuild(part: "Source") -> Module:
        from sparsec.compiler import compile_model
        from sparsec.options import Options

        options = Options(
            loaded.target, loaded.arch, weights=loaded.narrowed_weights, precision=loaded.precision, verify=False
        )
        return compile_model(part, options).module

    try:
        with terminal.showing_progress(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* was not verified", SparsecWarning)  # here it is an error
            (source, _), loaded = open_model(model), load(module, threads)
            feeds = flags.read_source_inputs(inputs, source)
            report = verify(source, loaded, feeds, weights=loaded.narrowed_weights, rebuild=rebuild)
        if report.skipped:
            raise VerificationError(f"{module} could not be verified: {report.skipped}")
    except VerificationError as error:
        if json:
            terminal.print_json({"passed": False, "error": str(error)})
        raise
    if json:
        said = {"notes": report.notes, "reference": report.reference}
        terminal.print_json({"passed": True, "outputs": report.outputs, "shapes": report.shapes, **said})
        return
    rows = [[item.name, f"{item.error:.2g}", f"{item.relative_rms:.2g}"] for item in report.outputs]
    terminal.table(["output", ">largest error", ">relative RMS error"], rows)
    print()
    print_verification(report)


def print_verification(report: "Report") -> None:
    terminal.paragraph(
        f"The answers match onnxruntime's in {words.count(len(report.shapes), 'run')}"
        f"{', as far as the warnings allow' if report.notes else ''}; "
        f"the largest error is {max(item.error for item in report.outputs):.2g}."
    )
    if report.reference:
        error = max(item.relative_rms for item in report.outputs)
        terminal.paragraph(
            f"{report.reference}. A last bit can flip such a rounding, so outputs were judged by their relative RMS "
            f"error, which is at most {error:.2g}."
        )
