import time
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Option

from sparsec.cli import flags, terminal
from sparsec.errors import OptionError
from sparsec.runtime.input_files import read_inputs
from sparsec.runtime.module import load
from sparsec.tools import words
from sparsec.tools.output import check_output, drafting

_VALUES_SHOWN = 3


def run(
    module: flags.Module,
    inputs: flags.Inputs = None,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="Save the outputs, by name, in this .npz file.")
    ] = None,
    threads: flags.Threads = None,
    json: flags.Json = False,
    debug: flags.Debug = False,
) -> None:
    """Run a compiled module once.

    \b
    Example:
      sparsec run model.sparsec --inputs in.npz -o out.npz
    """
    if output:
        check_output(output, *flags.files_of(inputs), *(module.iterdir() if module.is_dir() else ()))
    loaded = load(module, threads)
    ports = loaded.get_inputs()
    if ports and not inputs:
        wanted = ", ".join(f"{port.name} ({port.dtype}, {words.shape(port.shape)})" for port in ports)
        raise OptionError(f"give the inputs with --inputs in.npz; the module takes {wanted}")
    feeds = read_inputs(inputs or (), [port.name for port in ports])
    start = time.perf_counter()
    arrays = loaded.run(None, feeds)
    seconds = time.perf_counter() - start
    results = {port.name: array for port, array in zip(loaded.get_outputs(), arrays, strict=True)}
    if output:
        _save(output, results)
    if json:
        described = [{"name": name, "dtype": str(array.dtype), "shape": array.shape} for name, array in results.items()]
        terminal.print_json({"output": output and str(output), "seconds": seconds, "outputs": described})
        return
    rows = [[name, str(array.dtype), words.shape(array.shape), _start(array)] for name, array in results.items()]
    terminal.table(["output", "type", "shape", "values"], rows, wrapping="values")
    print()
    terminal.paragraph(f"Wrote {output}." if output else "Add -o out.npz to keep the outputs.")


def _start(array: np.ndarray) -> str:
    shown = [
        f"{value:.4g}" if isinstance(value, float) else str(value) for value in array.flat[:_VALUES_SHOWN].tolist()
    ]
    return " ".join(shown + ["..."] * (array.size > _VALUES_SHOWN))


def _save(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Not through numpy.savez, which cannot take an output named "file", and adds a suffix of its own."""
    with drafting(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array.astype(np.float32) if array.dtype.kind == "V" else array)
