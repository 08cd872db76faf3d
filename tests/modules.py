"""A small compiled module, and ways to run one outside this process: in a fresh Python, from C, and under qemu."""

import os
import subprocess
import sys
import tempfile
import textwrap
from functools import cache
from pathlib import Path

import numpy as np

import sparsec
from sparsec import hardware
from sparsec.runtime import toolchain
from tests.graphs import Graph, onnxruntime_outputs

ROOT = Path(__file__).resolve().parent.parent
FEATURES = 48
VOCABULARY = 50
# These pin libraries to the host's instructions, which an emulated processor may lack.
HOST_PROCESSOR_SETTINGS = (
    "OPENBLAS_",
    "GOTO",
    "BLIS_",
    "MKL_",
    "NPY_",
    "ATEN_CPU_",
    "ONEDNN_",
    "DNNL_",
    "GLIBC_TUNABLES",
)


@cache
def small_model(seed=0):
    """Two inputs and two outputs, with a dynamic batch. It has a lookup, two layers and a norm."""
    g = Graph(seed)
    x, ids = g.input("x", ["batch", FEATURES]), g.input("ids", ["batch"], "int64")
    summed = g.op("Add", x, g.op("Gather", g.random(VOCABULARY, FEATURES), ids))
    hidden = g.op("Relu", g.linear(summed, FEATURES, 160, name="up"))
    return g.model(g.layer_norm(g.linear(hidden, 160, 24, name="down"), 24), summed)


@cache
def small_module(seed=0, arch=None):
    return sparsec.compile(small_model(seed), arch=arch, threads=2, verify=False)


def small_feed(batch=70):
    rng = np.random.default_rng(batch)
    return {"x": rng.standard_normal((batch, FEATURES), np.float32), "ids": rng.integers(0, VOCABULARY, batch)}


def assert_right(outputs, feed, seed=0):
    for got, right in zip(outputs, onnxruntime_outputs(small_model(seed), feed), strict=True):
        assert (got.shape, got.dtype) == (right.shape, right.dtype)
        np.testing.assert_allclose(got, right, rtol=0, atol=1e-4)


def run_program(*command, status=0, **options) -> subprocess.CompletedProcess:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=600, check=False, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def environment(**variables) -> dict[str, str]:
    """In which Python imports this checkout's sparsec."""
    return os.environ | {"PYTHONPATH": str(ROOT), "OPENBLAS_NUM_THREADS": "1"} | variables


def run_python(script, *arguments, launcher=(), status=0, **variables) -> str:
    """What a fresh interpreter prints."""
    command = [*launcher, sys.executable, "-c", textwrap.dedent(script), *arguments]
    settings = environment(**variables)
    if launcher:
        settings = {name: value for name, value in settings.items() if not name.startswith(HOST_PROCESSOR_SETTINGS)}
        settings["OPENBLAS_NUM_THREADS"] = "1"
    return run_program(*command, status=status, env=settings).stdout


def build_c_program(source: Path, folder: Path, triple: str, *flags) -> Path:
    """Against the standalone module in the folder. The program lands beside it."""
    program = folder.parent / source.stem
    paths = [f"-I{folder}/include", f"-L{folder}/lib", f"-Wl,-rpath,{folder}/lib"]
    run_program(*toolchain.find_compiler(triple), *flags, source, *paths, "-lsparsec", "-o", program)
    return program


def emulator(triple: str, cpu: str = "max") -> list[str]:
    """qemu runs Arm, and x86 up to AVX2. Other values of `cpu` are "cortex-a53", "Nehalem" and "Haswell"."""
    libraries = [] if triple == hardware.host_triple() else ["-L", f"/usr/{triple}"]
    return [f"qemu-{triple.partition('-')[0]}", *libraries, "-cpu", cpu]


def run_c_example(program: Path, folder: Path, module, feed, launcher=()) -> list[np.ndarray]:
    arguments = []
    for number, port in enumerate(module.get_inputs()):
        array, path = np.asarray(feed[port.name], port.dtype), folder.parent / f"input{number}.bin"
        array.tofile(path)
        arguments += ["x".join(map(str, array.shape)), path]
    written = folder.parent / "outputs.bin"
    lines = run_program(*launcher, program, folder, "-o", written, *arguments, env={"PATH": os.defpath}).stdout
    outputs = []
    with written.open("rb") as file:
        for port, line in zip(module.get_outputs(), lines.splitlines()[len(module.get_inputs()) :], strict=True):
            shape = [int(size) for size in line.rpartition("[")[2].partition("]")[0].split(",") if size]
            outputs.append(np.fromfile(file, port.dtype, int(np.prod(shape))).reshape(shape))
    return outputs


def run_emulated(module, *feeds, cpu="max") -> list[list[np.ndarray]]:
    """The outputs for each set of inputs, of a module that was compiled for another processor, such as "aarch64"."""
    triple = hardware.CPUS[module.arch].triple
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "model.sparsec")
        module.save(folder, standalone=True)
        program = build_c_program(folder / "examples/run.c", folder, triple)
        return [run_c_example(program, folder, module, feed, emulator(triple, cpu)) for feed in feeds]
