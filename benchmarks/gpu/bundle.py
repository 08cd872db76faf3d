"""Build an archive that checks and times the CUDA kernels on a machine with a GPU, and with no TVM or network.

python -m benchmarks.gpu.bundle --arch sm_90a
"""

import argparse
import json
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import sparsec
from benchmarks.gpu.device.cases import EPSILON, patterns_for
from benchmarks.gpu.trials import build_trial
from sparsec import hardware
from sparsec.epilogues import Norm
from sparsec.formats.cuda import Blocks, GpuFormat, TwoOfFour, gpu_formats
from sparsec.schedules.cuda.layer import schedules_for
from tests.cuda import models
from tests.graphs import onnxruntime_outputs

Job = dict[str, Any]
Case = tuple[tuple[int, int], tuple[int, ...], str]  # outputs and inputs; tokens; "edges", "normed" or "timed"
Model = tuple[str, onnx.ModelProto, dict[str, np.ndarray], dict[str, Any]]  # with its inputs and compile options

CASES: tuple[Case, ...] = (
    ((259, 331), (1, 7, 33, 129), "edges"),
    ((772, 200), (1, 129, 299), "normed"),
    ((4096, 4096), (1, 16, 128, 4096), "timed"),
    ((3072, 768), (1, 16, 128, 1024), "timed"),
)
_PACKAGE = Path(sparsec.__file__).parent
_NEEDED = (
    "__init__.py",
    "errors.py",
    "hardware.py",
    "runtime/*.py",
    "sparsity/matrix.py",
    "sparsity/quantised.py",
    "formats/cuda/*.py",
)


def all_formats() -> list[GpuFormat]:
    """Blocked ELL runs BSR's code but for where a band starts, so one block height stands for all."""
    return [
        stored
        for half in (True, False)
        for stored in gpu_formats(half)
        if (half or not isinstance(stored, TwoOfFour))
        and not (isinstance(stored, Blocks) and stored.uniform and stored.rows != 32)
    ]


def all_models() -> Iterator[Model]:
    for name, (model, inputs), sizes, options in (
        ("tiny BERT", models.bert(), (3, 45), {}),
        ("tiny BERT, few tokens", models.bert(), (1, 3), {}),
        ("tiny BERT in CSR", models.bert(), (3, 45), {"format": "csr"}),
        ("tiny CNN", models.cnn(), (3,), {}),
        ("tiny CNN in CSR", models.cnn(), (3,), {"format": "csr"}),
        ("other operators", models.other_operators(), (5,), {}),
        ("one layer of BERT-base", models.bert(768, 12, 1), (8, 128), {"input_shapes": {"ids": (8, 128)}}),
        ("2:4 stack", models.two_of_four_stack(1024), (1024,), {"input_shapes": {"x": (1024, 1024)}}),
    ):
        yield name, model, inputs(*sizes), options


def write_bundle(
    folder: Path, arch: str, formats: Sequence[GpuFormat], cases: Sequence[Case], whole: Iterator[Model]
) -> None:
    for path in (path for pattern in _NEEDED for path in _PACKAGE.glob(pattern)):
        copy = folder / path.relative_to(_PACKAGE.parent)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, copy)
    shutil.copytree(Path(__file__).with_name("device"), folder / "device", ignore=shutil.ignore_patterns("__pycache__"))
    (folder / "modules").mkdir()
    jobs = [_model_job(folder, f"modules/model{number}", arch, *model) for number, model in enumerate(whole)]
    for case in cases:
        jobs += _product_jobs(folder, arch, formats, *case)
    (folder / "jobs.json").write_text(json.dumps(jobs, indent=1))


def _model_job(
    folder: Path, stem: str, arch: str, name: str, model: onnx.ModelProto, feed: dict[str, np.ndarray], options: Job
) -> Job:
    print(name, file=sys.stderr)
    module = sparsec.compile(model, "cuda", arch, verify=False, **options)
    module.save(folder / stem)
    inputs = {f"input{at}": feed[port.name] for at, port in enumerate(module.get_inputs())}
    outputs = {f"output{at}": array for at, array in enumerate(onnxruntime_outputs(model, feed))}
    np.savez_compressed(
        folder / f"{stem}.npz", onnx=np.frombuffer(model.SerializeToString(), np.uint8), **inputs, **outputs
    )
    files = {"module": stem, "arrays": f"{stem}.npz"}
    half = any(array.dtype == np.float16 for array in outputs.values())
    return {"kind": "model", "name": name, **files, "tolerance": 1e-2 if half else 1e-3}


def _product_jobs(
    folder: Path, arch: str, formats: Sequence[GpuFormat], shape: tuple[int, int], tokens: Sequence[int], kind: str
) -> Iterator[Job]:
    gpu, timed, normed = hardware.find_gpu(arch), kind == "timed", kind == "normed"
    epilogue = (Norm(True, EPSILON, np.ones(shape[0], np.float32), np.zeros(shape[0], np.float32)),) * normed
    # All block formats finish a tile with the same code.
    formats = [stored for stored in formats if not (normed and isinstance(stored, Blocks) and stored.rows != 16)]
    for half in dict.fromkeys(stored.half for stored in formats):
        own = [stored for stored in formats if stored.half == half]
        case = {"half": half, "shape": shape, "tokens": tokens, "timed": timed, "normed": normed}
        where = f"{'fp16' if half else 'fp32'} {shape[0]}x{shape[1]}{' normed' * normed}"
        for stored in own:
            schedules = schedules_for(stored, gpu.has_wgmma)
            name = f"{stored.name} {schedules[0].family} {where}"
            print(name, file=sys.stderr)
            stem = "modules/" + name.replace(" ", "_").replace(":", "of")
            build_trial(schedules, *shape, gpu, epilogue).save(folder / stem)
            names = [schedule.name for schedule in schedules]
            yield {"kind": "trial", "name": name, "module": stem, "format": repr(stored), "schedules": names, **case}
        if timed:
            patterns = list(dict.fromkeys(pattern for stored in own for pattern in patterns_for(stored)))
            yield {"kind": "peer", "name": f"peers {where}", "patterns": patterns, **case}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--arch", default="sm_90a", help="the GPU's architecture; sm_90a is an H100's")
    parser.add_argument("-o", "--output", type=Path, default=Path("build"), help="the folder for sparsec-gpu.tar.gz")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="sparsec-") as temporary:
        try:
            write_bundle(Path(temporary, "sparsec-gpu"), arguments.arch, all_formats(), CASES, all_models())
        except sparsec.SparsecError as error:
            sys.exit(str(error))
        archive = shutil.make_archive(
            str(arguments.output.resolve() / "sparsec-gpu"), "gztar", temporary, "sparsec-gpu"
        )
    print(f"{archive}: {Path(archive).stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
