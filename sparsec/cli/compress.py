import math
import runpy
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from sparsec.cli import flags, layers, terminal
from sparsec.errors import OptionError
from sparsec.tools import words

if TYPE_CHECKING:
    from sparsec.tools.compression.records import Compression

_INTERRUPTED = 130


def compress(
    model: flags.Model,
    data: Annotated[
        list[str],
        Option(metavar="[NAME=]FILE", help="Unlabelled inputs: arrays, a .txt file of texts, or a folder of pictures."),
    ],
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="The default is NAME-small.onnx, in this folder.")
    ] = None,
    keep: Annotated[float, Option(metavar="SHARE", help="The least share of the original's score.")] = 0.99,
    minutes: Annotated[float, Option("--minutes", metavar="MINUTES", help="The most time that it takes.")] = 30,
    labels: Annotated[
        Path | None, Option(metavar="FILE", help="Each example's class, as .npy or one on a line: scores by accuracy.")
    ] = None,
    evaluate: Annotated[
        str | None, Option(metavar="FILE:FUNCTION", help="Scores by a Python function of run(feeds).")
    ] = None,
    agreement: Annotated[
        str | None, Option(metavar="KIND", help="What the outputs are: classes, tokens, embeddings or values.")
    ] = None,
    preprocessor: Annotated[
        str | None,
        Option(
            "--preprocessor", "--tokenizer", metavar="NAME", help="Its folder or hf:OWNER/NAME, for text or pictures."
        ),
    ] = None,
    target: flags.Target = "cpu",
    arch: flags.Arch = None,
    no_distil: Annotated[bool, Option("--no-distil", help="Only refit, even if PyTorch is installed.")] = False,
    report: flags.Report = None,
    unfold: flags.Unfold = False,
    json: flags.Json = False,
    debug: flags.Debug = False,
) -> None:
    """Make the fastest model that keeps its accuracy.

    With no --labels or --evaluate, the score is agreement with the original. Ctrl-C writes the best model so far.

    \b
    Example:
      sparsec compress model.onnx --data samples.npz -o small.onnx
    """
    from sparsec.tools.compress import compress
    from sparsec.tools.output import check_output

    output = output or Path(f"{flags.stem_of(model)}-small.onnx")
    for written in filter(None, (output, report) if evaluate else ()):
        check_output(written, str(evaluate).rpartition(":")[0])
    with terminal.showing_progress():
        result = compress(
            model,
            output,
            data,
            _function(evaluate) if evaluate else None,
            keep,
            minutes,
            arch,
            target=target,
            labels=labels,
            agreement=agreement,
            preprocessor=preprocessor,
            distil=not no_distil,
            report=report,
        )
    if json:
        terminal.print_json(result)
    else:
        _print(result, unfold)
        terminal.wrote(report)
    if result.interrupted:
        raise typer.Exit(_INTERRUPTED)


def _function(given: str) -> Any:
    file, _, name = given.rpartition(":")
    if not (file and name):
        raise OptionError(f"--evaluate takes FILE:FUNCTION, such as score.py:evaluate, not {given!r}")
    if not Path(file).is_file():
        raise OptionError(f"--evaluate: there is no file {file}")
    sys.path.append(str(Path(file).resolve().parent))  # for its own imports, as when it is run
    try:
        found = runpy.run_path(file).get(name)
    except Exception as error:
        raise OptionError(f"--evaluate: loading {file} raised {type(error).__name__}: {error}") from error
    if not callable(found):
        raise OptionError(f"--evaluate: {file} has no function {name!r}")
    return found


def _print(result: "Compression", unfold: bool) -> None:
    layers.print_table(
        ["layer", ">weights", ">zeros", "pattern", "type", *["why"] * unfold],
        layers.groups(result.layers, lambda layer: (layer.weights, layer.pattern, layer.number_type), unfold),
        lambda group: [
            f"{group[0].weights:,}",
            layers.zeros([layer.sparsity for layer in group]),
            group[0].pattern,
            group[0].number_type,
            *[group[0].reason] * unfold,
        ],
        wrapping="why" * unfold,
    )
    print()
    rows = [
        [each.method, words.zeros(each.sparsity), f"{each.score:.4g}", words.times(each.speedup), result.verdict(at)]
        for at, each in enumerate(result.attempts)
    ]
    terminal.table(["attempt", ">zeros", ">score", ">speed-up", ""], rows)
    print()
    measured = math.isfinite(result.speedup)
    speed = f" Compiled, it is {words.times(result.speedup)} as fast as onnxruntime is with the original." * measured
    terminal.paragraph(
        f"{'Interrupted. ' * result.interrupted}Wrote {result.output} ({words.size(result.file_bytes)}, from "
        f"{words.size(result.original_file_bytes)}). It scores {result.score:.4g}, and the original "
        f"{result.original_score:.4g}. The score is {result.metric}.{speed}"
    )
    terminal.bullets(result.advice)
