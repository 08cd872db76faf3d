"""The list of commands, and how each kind of failure ends."""

import io
import signal
import sys
import traceback
import warnings
from collections.abc import Sequence
from importlib.abc import MetaPathFinder
from typing import Annotated

import typer

from sparsec.cli import analyze, benchmark, compile, compress, flags, profile, prune, run, terminal, verify
from sparsec.errors import OptionError, SparsecError, SparsecWarning
from sparsec.version import __version__

_FAILED, _MISUSED, _INTERRUPTED = 1, 2, 130

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    compress.compress,
    compile.compile,
    run.run,
    verify.verify,
    benchmark.benchmark,
    analyze.analyze,
    profile.profile,
    prune.prune,
):
    app.command()(command)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"sparsec {__version__}")
        raise typer.Exit


@app.callback()
def _overview(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
    debug: flags.Debug = False,
) -> None:
    """Compress ONNX models, and compile them into small, fast modules.

    \b
    Example:
      sparsec compress model.onnx --data samples.npz -o small.onnx
      sparsec compile small.onnx
      sparsec benchmark small.onnx small.sparsec
    """


class _WithoutTorch(MetaPathFinder):
    """TVM imports PyTorch if it finds it, which takes seconds that only an export needs."""

    def find_spec(self, name: str, *_: object) -> None:
        if name == "torch":
            importers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
            if any(importer.startswith("tvm") for importer in importers):
                raise ModuleNotFoundError("the sparsec command does not let TVM load PyTorch", name=name)


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status."""
    if arguments is None:  # this process is the command
        arguments = sys.argv[1:]
        sys.meta_path.insert(0, _WithoutTorch())
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # layer names need not suit the locale
    # Being terminated unwinds as Ctrl-C does, so that drafts are removed.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("default", SparsecWarning)
            warnings.showwarning = lambda message, *_, **__: terminal.message("warning", str(message))
            app(list(arguments), prog_name="sparsec")
    except SystemExit as stop:
        return int(stop.code or 0)
    except KeyboardInterrupt:
        return _INTERRUPTED
    except Exception as error:
        if "--debug" in arguments:
            traceback.print_exc()
        terminal.message("error", _explain(error))
        return _MISUSED if isinstance(error, OptionError) else _FAILED
    finally:
        signal.signal(signal.SIGTERM, previous)
    return 0


def _explain(error: Exception) -> str:
    if isinstance(error, SparsecError | OSError):
        return str(error)
    if isinstance(error, MemoryError):
        return "out of memory"
    summary = (str(error).strip().splitlines() or [""])[-1]
    return f"this is a bug in sparsec ({type(error).__name__}: {summary}); --debug shows where"
