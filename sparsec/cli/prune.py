from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from sparsec.cli import flags, layers, terminal
from sparsec.tools import words

if TYPE_CHECKING:
    from sparsec.tools.prune import Pruning

_OUTPUTS_SHOWN = 6


def prune(
    model: flags.Model,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="The default is NAME-pruned.onnx, in this folder.")
    ] = None,
    sparsity: Annotated[float | None, Option(metavar="FRACTION", help="The share of zeros, such as 0.9.")] = None,
    pattern: Annotated[
        str, Option(metavar="NAME", help="unstructured, rows, channels, a block such as 4x1, or N:M such as 2:4.")
    ] = "unstructured",
    global_ranking: Annotated[bool, Option("--global", help="Rank the weights of all layers together.")] = False,
    calibration: Annotated[
        list[str] | None, Option(metavar="[NAME=]FILE", help="Real inputs, to rank weights by their effect.")
    ] = None,
    refit: Annotated[
        bool, Option("--refit", help="Fit the weights that stay to the original's outputs on those inputs.")
    ] = False,
    include: Annotated[
        list[str] | None, Option(metavar="GLOB", help="Prune only these layers, be they first or last.")
    ] = None,
    exclude: Annotated[list[str] | None, Option(metavar="GLOB", help="Leave these layers alone.")] = None,
    sparse_initializers: Annotated[
        bool, Option("--sparse-initializers", help="Write a smaller file, with values and indices.")
    ] = False,
    no_compare: Annotated[bool, Option("--no-compare", help="Do not measure how far the outputs moved.")] = False,
    unfold: flags.Unfold = False,
    json: flags.Json = False,
    debug: flags.Debug = False,
) -> None:
    """Make a sparse copy of a model.

    Embeddings, depthwise convolutions and the first and last layers are left alone.

    \b
    Example:
      sparsec prune model.onnx --sparsity 0.9 -o pruned.onnx
    """
    from sparsec.tools.prune import prune

    with terminal.showing_progress():
        source, feeds = flags.with_inputs(model, calibration)
        result = prune(
            source,
            output or f"{flags.stem_of(model)}-pruned.onnx",
            sparsity=sparsity,
            pattern=pattern,
            global_ranking=global_ranking,
            calibration=feeds,
            refit=refit,
            include=include or (),
            exclude=exclude or (),
            sparse_initializers=sparse_initializers,
            compare=not no_compare,
        )
    if json:
        terminal.print_json(result)
    else:
        _print(result, unfold)


def _print(result: "Pruning", unfold: bool) -> None:
    layers.print_table(
        ["layer", ">weights", ">zeros", "left alone"],
        layers.groups(result.layers, lambda layer: (layer.weights, layer.skipped), unfold),
        lambda group: [f"{group[0].weights:,}", layers.zeros([x.sparsity for x in group]), group[0].skipped or ""],
    )
    if result.drift:
        print()
        rows = [
            [drift.output, f"{drift.relative_error:.1%}", f"{drift.cosine:.4f}", f"{drift.largest_change:.3g}"]
            for drift in result.drift[: None if unfold else _OUTPUTS_SHOWN]
        ]
        terminal.table(["output", ">moved by", ">cosine", ">largest change"], rows)
        if len(rows) < len(result.drift):
            print(f"and {len(result.drift) - len(rows)} more, which --all lists")
    print()
    terminal.paragraph(
        f"Wrote {result.output} ({words.size(result.file_bytes)}). "
        f"{words.zeros(result.sparsity)} of its layers' weights are zeros."
    )
    terminal.bullets(result.advice)
