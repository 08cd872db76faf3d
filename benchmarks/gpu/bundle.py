"""Build an archive that checks and times the CUDA kernels on a machine with a GPU, and with no TVM or network.

python -m benchmarks.gpu.bundle --arch sm_90a
"""

import argparse
import json
import shutil
import sys
import tarfile
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import sparsec
from benchmarks.gpu.device.cases import EPSILON, described, patterns_for
from benchmarks.gpu.device.summary import HEADLINES
from benchmarks.gpu.networks import Whole, small_models, timed_models
from benchmarks.gpu.trials import build_trial
from sparsec import hardware
from sparsec.epilogues import Norm
from sparsec.formats.cuda import Bitmask, Blocks, Codes, Csr, Fragments, GpuFormat, TwoOfFour, gpu_formats
from sparsec.schedules.cuda.layer import schedules_for
from tests.graphs import onnxruntime_outputs

Job = dict[str, Any]

NARROW_FORMATS = (
    Fragments(half=True, codes=Codes("uint4", 32)),
    Fragments(codes=Codes("uint4", 32)),
    Fragments(codes=Codes("bfloat16")),
    TwoOfFour(half=True, codes=Codes("uint8", 16)),
    Bitmask(half=True, codes=Codes("int8")),
    Csr(codes=Codes("int8")),
)
_MOST_BYTES = 60e6
_MOST_ONNX_BYTES = 50e6  # of a model that is shipped for onnxruntime too
_SECONDS = {"trial": 45, "model": 45, "peer": 45, "onnxruntime": 20, "pytorch": 130, "sanitizer": 40}  # at the most
_PACKAGE = Path(sparsec.__file__).parent
_NEEDED = ("*.py", "runtime/*.py", "sparsity/*.py", "formats/format.py", "formats/cuda/*.py")


def all_formats() -> list[GpuFormat]:
    """Blocked ELL runs BSR's code but for where a band starts, so one block height stands for all."""
    return [
        stored
        for half in (True, False)
        for stored in gpu_formats(half)
        if (half or not isinstance(stored, TwoOfFour))
        and not (isinstance(stored, Blocks) and stored.uniform and stored.rows != 32)
    ]


class Bundle:
    """A folder of jobs, which run in the order in which they are added. Each belongs to the current `stage`."""

    def __init__(self, folder: Path, arch: str) -> None:
        self._folder, self._gpu, self.stage = folder, hardware.find_gpu(arch), "correctness"
        self.jobs: list[Job] = []
        for path in (path for pattern in _NEEDED for path in _PACKAGE.glob(pattern)):
            copy = folder / path.relative_to(_PACKAGE.parent)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, copy)
        shutil.copytree(
            Path(__file__).with_name("device"), folder / "device", ignore=shutil.ignore_patterns("__pycache__")
        )
        (folder / "modules").mkdir()

    def add(self, kind: str, name: str, **job: Any) -> None:
        print(f"{self.stage}: {name}", file=sys.stderr)
        self.jobs.append({"kind": kind, "stage": self.stage, "name": name, "most_seconds": _SECONDS[kind], **job})
        (self._folder / "jobs.json").write_text(json.dumps(self.jobs, indent=1))

    def add_model(self, whole: Whole) -> None:
        stem = f"modules/model{len(self.jobs)}"
        sparsec.compile(whole.model, "cuda", self._gpu.arch, verify=False, **whole.options).save(self._folder / stem)
        np.savez(self._folder / f"{stem}.npz", *whole.feed.values(), *onnxruntime_outputs(whole.model, whole.feed))
        case = {"model": whole.name, "arrays": f"{stem}.npz", "inputs": list(whole.feed), "half": whole.half}
        case |= {"tolerance": 2e-2 if whole.half else 1e-3, "timed": bool(whole.network)}
        self.add("model", whole.name, module=stem, **case)
        if whole.network:
            self.add("pytorch", f"{whole.name}, in PyTorch", network=whole.network, **case)
        if whole.network and whole.model.ByteSize() < _MOST_ONNX_BYTES:
            (self._folder / f"{stem}.onnx").write_bytes(whole.model.SerializeToString())
            self.add("onnxruntime", f"{whole.name}, in onnxruntime", onnx=f"{stem}.onnx", **case)

    def add_products(
        self,
        formats: Iterable[GpuFormat],
        shape: tuple[int, int],
        tokens: Sequence[int],
        normed: bool = False,
        **more: Any,
    ) -> None:
        """They are timed unless the stage is correctness."""
        epilogue = (Norm(True, EPSILON, np.ones(shape[0], np.float32), np.zeros(shape[0], np.float32)),) * normed
        for stored in formats:
            schedules = schedules_for(stored, self._gpu.has_wgmma)
            name = f"{stored.name} {schedules[0].family} {stored.numbers} {shape[0]}x{shape[1]}{' normed' * normed}"
            stem = "modules/" + name.replace(" ", "_").replace(":", "of")
            if not (self._folder / stem).exists():
                build_trial(schedules, *shape, self._gpu, epilogue).save(self._folder / stem)
            case = {
                "format": described(stored),
                "half": stored.half,
                "shape": shape,
                "tokens": tokens,
                "normed": normed,
            }
            case |= {"patterns": patterns_for(stored), "timed": self.stage != "correctness"}
            case |= {"tolerance": 2e-3 if stored.half else 2**-17, "schedules": [each.name for each in schedules]}
            self.add("trial", name, module=stem, **case | more)

    def add_sanitizer(self) -> None:
        """For the jobs so far."""
        numbers = [at for at, job in enumerate(self.jobs) if job["kind"] == "trial"]
        for tool in ("memcheck", "racecheck"):
            self.add("sanitizer", f"compute-sanitizer {tool}", tool=tool, numbers=numbers)


def write_bundle(folder: Path, arch: str) -> None:
    bundle, formats = Bundle(folder, arch), all_formats()
    for whole in small_models():
        bundle.add_model(whole)
    bundle.add_products([*formats, *NARROW_FORMATS], (259, 331), (1, 7, 33, 129))
    # All block formats finish a tile with the same code.
    finishes = [stored for stored in formats if not isinstance(stored, Blocks) or stored.rows == 16]
    bundle.add_products(finishes, (772, 200), (1, 129, 299), normed=True)
    bundle.add_sanitizer()
    bundle.add_products([Fragments()], (64, 16384), (8,), patterns=["dense", "positive"], tolerance=2**-18)

    bundle.stage = "headline"
    for line in HEADLINES:
        own = [stored for stored in formats if stored.half == line.half and stored.name.startswith(line.formats)]
        case = {"shape": (line.side, line.side), "tokens": line.tokens, "patterns": [line.pattern]}
        bundle.add_products(own, **case)
        bundle.add("peer", f"peers of {line.formats[0]}", half=line.half, tolerance=1e-2, **case)
    for whole in timed_models():
        bundle.add_model(whole)

    bundle.stage = "prices"
    bundle.add_products([*formats, *NARROW_FORMATS[:2]], (3072, 768), (1, 16, 128, 1024))
    bundle.add_products([*formats, *NARROW_FORMATS[:2]], (4096, 4096), (1, 16, 128, 2048))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--arch", default="sm_90a", help="the GPU's architecture; sm_90a is an H100's")
    parser.add_argument("-o", "--output", type=Path, default=Path("build"), help="the folder for sparsec-gpu.tar.gz")
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    path = arguments.output / "sparsec-gpu.tar.gz"
    with tempfile.TemporaryDirectory(prefix="sparsec-") as temporary:
        try:
            write_bundle(Path(temporary, "sparsec-gpu"), arguments.arch)
        except sparsec.SparsecError as error:
            sys.exit(str(error))
        with tarfile.open(path, "w:gz", compresslevel=6) as archive:
            archive.add(Path(temporary, "sparsec-gpu"), "sparsec-gpu")
    print(f"{path}: {path.stat().st_size / 1e6:.1f} MB")
    if path.stat().st_size > _MOST_BYTES:
        sys.exit(f"that is over the {_MOST_BYTES / 1e6:.0f} MB which it should fit in; name one architecture")


if __name__ == "__main__":
    main()
