"""Run a list of passes: report progress, write the IR after each one when asked, and name the one that fails."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import tvm

from sparsec import progress
from sparsec.errors import OptionError, SparsecError, UnsupportedError


def run_passes(
    ir_module: tvm.IRModule, passes: Sequence[tvm.transform.Pass], stage: str, dump: Path | None = None
) -> tvm.IRModule:
    for number, step in enumerate(passes, 1):
        progress.report(stage, number - 1, len(passes))
        with blaming(f"the pass {step.info.name}"):
            ir_module = step(ir_module)
        write_ir(ir_module, dump, f"{number:02}-{step.info.name}")
    return ir_module


def write_ir(ir_module: tvm.IRModule, folder: Path | None, name: str) -> None:
    if folder is None:
        return
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / (re.sub(r"[^\w-]", "_", name) + ".py")).write_text(ir_module.script(), encoding="utf-8")
    except OSError as error:
        raise OptionError(f"cannot write the IR to {folder}: {error.strerror}") from error


@contextmanager
def blaming(step: str) -> Iterator[None]:
    """A model that trips TVM, or a fault of ours, is still a SparsecError. Its cause keeps the traceback."""
    try:
        yield
    except (SparsecError, Warning):
        raise
    except MemoryError as error:
        raise UnsupportedError(f"{step} ran out of memory") from error
    except Exception as error:
        if type(error) is RuntimeError and not str(error).partition("\n")[0]:  # TVM's form of Ctrl-C in a pass
            raise KeyboardInterrupt from None
        said = (str(error).strip().splitlines() or [""])[-1]
        raise UnsupportedError(
            f"{step} failed on this model, which is a fault in sparsec: {type(error).__name__}: {said:.400}"
        ) from error
