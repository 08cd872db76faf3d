"""The flags that several commands share, and their meaning as Python arguments."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from sparsec.errors import OptionError
from sparsec.frontend import hub
from sparsec.runtime.input_files import read_inputs

if TYPE_CHECKING:
    from sparsec.frontend.onnx.source import Source

_SHAPES = 'Fix dynamic sizes: "input_ids:1x128,attention_mask:1x128".'

Model = Annotated[
    Path,
    Argument(
        metavar="MODEL", help="An ONNX file, a Hugging Face model's folder, or hf:OWNER/NAME.", show_default=False
    ),
]
Module = Annotated[Path, Argument(metavar="MODULE", help="A compiled module's folder.", show_default=False)]
Target = Annotated[str, Option(metavar="NAME", help="cpu or cuda.")]
Arch = Annotated[
    str | None, Option(metavar="NAME", help="x86-64-v3, aarch64, sm_90, ... The default is this machine's.")
]
InputShapes = Annotated[list[str] | None, Option(metavar="SHAPES", help=_SHAPES)]
InputShapeCases = Annotated[list[str] | None, Option(metavar="SHAPES", help=f"{_SHAPES} Repeat it for more cases.")]
Format = Annotated[str, Option(metavar="NAME", help="One format for every layer that it can hold: dense, csr, ...")]
LayerFormat = Annotated[
    list[str] | None, Option(metavar="GLOB=NAME", help="A format for the layers that match. Repeat it for more.")
]
NoFuse = Annotated[bool, Option("--no-fuse", help="Keep bias, activation and norm as kernels of their own.")]
Tune = Annotated[bool, Option("--tune", help="Choose formats by measuring them on this machine.")]
TuneBudget = Annotated[float | None, Option(metavar="SECONDS", help="The most time that --tune takes (default: 60).")]
Rpc = Annotated[str | None, Option(metavar="HOST:PORT", help="Let --tune measure on this TVM RPC server.")]
Threads = Annotated[int | None, Option(metavar="N", help="The default is the cores that this process may use.")]
Weights = Annotated[str | None, Option(metavar="TYPE", help="Narrow the stored weights to fp16, bf16 or int8.")]
Precision = Annotated[int | None, Option(metavar="BITS", help="Let layers multiply in 16 or 8 bits (default: 32).")]
SkipPadding = Annotated[
    bool, Option("--skip-padding", help="Do not compute the tokens that the attention mask hides; they give zeros.")
]
SparseInputs = Annotated[
    list[str] | None, Option(metavar="NAMES", help="Inputs that `run` is to take as scipy.sparse matrices.")
]
NoVerify = Annotated[bool, Option("--no-verify", help="Do not compare the answers with onnxruntime's.")]
DumpIr = Annotated[Path | None, Option(metavar="DIR", help="Write the IR after every pass.")]
Inputs = Annotated[
    list[str] | None,
    Option(metavar="[NAME=]FILE", help="Real inputs, from .npz, .npy or .pb files. Repeat it for more."),
]
Seconds = Annotated[float, Option(metavar="SECONDS", help="How long to measure.")]
Report = Annotated[Path | None, Option(metavar="FILE", help="Write a self-contained HTML page.")]
Csv = Annotated[Path | None, Option(metavar="FILE", help="Write the table as CSV.")]
Unfold = Annotated[bool, Option("--all", help="List repeated layers one by one.")]
Json = Annotated[bool, Option("--json", help="Print one JSON document and nothing else.")]
Debug = Annotated[bool, Option("--debug", help="Show the traceback of an error.")]

_UNCHANGED = ("target", "arch", "format", "tune", "tune_budget", "rpc", "weights", "precision", "dump_ir")


def compile_arguments(given: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `sparsec.compile` that a command's flags stand for, but for shapes and threads."""
    arguments = {name: given[name] for name in _UNCHANGED if given.get(name) is not None}
    for name in ("tune_budget", "rpc"):
        if name in arguments and not arguments.get("tune"):
            raise OptionError(f"--{name.replace('_', '-')} means nothing without --tune")
    arguments |= {name: False for name in ("fuse", "verify") if given.get(f"no_{name}")}
    if given.get("skip_padding"):
        arguments["skip_padding"] = True
    if given.get("layer_format"):
        arguments["layer_formats"] = dict(map(_layer_format, given["layer_format"]))
    if given.get("sparse_inputs"):
        arguments["sparse_inputs"] = [name.strip() for names in given["sparse_inputs"] for name in names.split(",")]
    return arguments


def all_compile_arguments(given: Mapping[str, Any]) -> dict[str, Any]:
    shapes = parse_shapes(given["input_shapes"])
    return compile_arguments(given) | {"input_shapes": shapes, "threads": given["threads"]}


def parse_shapes(texts: Sequence[str] | None) -> dict[str, tuple[int, ...]]:
    """A name may hold colons, as TensorFlow's do, and commas too."""
    shapes: dict[str, tuple[int, ...]] = {}
    for text in texts or ():
        rest = text.strip()
        while rest:
            entry = re.match(r"(.+?):\s*([0-9]{1,18}(?:[xX×][0-9]{1,18})*)\s*(?:,\s*|$)", rest)
            if not entry or entry[1] in shapes:
                problem = f"gives {entry[1]!r} twice" if entry else f"cannot read {rest!r}"
                raise OptionError(f'--input-shapes {problem}; write it as "input_ids:1x128,attention_mask:1x128"')
            shapes[entry[1]] = tuple(map(int, re.findall("[0-9]+", entry[2])))
            rest = rest[entry.end() :]
    return shapes


def parse_counts(flag: str, text: str) -> list[int]:
    if not re.fullmatch(r"\s*[0-9]{1,9}\s*(,\s*[0-9]{1,9}\s*)*", text):
        raise OptionError(f"{flag} takes whole numbers with commas between them, such as 1,2,4, not {text!r}")
    return list(map(int, text.split(",")))


def _layer_format(text: str) -> tuple[str, str]:
    pattern, _, name = text.rpartition("=")
    if not (pattern and name):
        raise OptionError(f"--layer-format takes GLOB=FORMAT, such as 'encoder.layer.0.*=dense', not {text!r}")
    return pattern, name


def files_of(inputs: Sequence[str] | None) -> list[str]:
    """Every file that `--inputs` may mean, so that no output overwrites one."""
    return [file for given in inputs or () for file in (given, given.partition("=")[2]) if file]


def read_source_inputs(files: Sequence[str] | None, source: "Source") -> dict[str, Any] | None:
    return read_inputs(files, [port.name for port in source.inputs]) if files else None


def with_inputs(model: Path, files: Sequence[str] | None) -> tuple["Path | Source", dict[str, Any] | None]:
    """Naming the files' arrays needs the model, which then need not be read or exported again."""
    from sparsec.frontend.models import open_model

    if not files:
        return model, None
    source, _ = open_model(model)
    return source, read_source_inputs(files, source)


def stem_of(model: Path) -> str:
    """For a default output. The dot in a name such as Qwen2.5 starts no suffix."""
    if not hub.is_pretrained(str(model)):
        return model.stem
    name = model.resolve() if model.is_dir() else Path(str(model).removeprefix(hub.PREFIX).partition("@")[0])
    return name.name.removesuffix(".onnx")
