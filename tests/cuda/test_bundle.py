"""The GPU bundle and the fitting script, with the emulator in the GPU's place."""

import json
import os
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest

from benchmarks.gpu import bundle, fit
from benchmarks.gpu.device.summary import summary
from sparsec.backend.cuda import nvcc
from sparsec.costs.gpu import PRICES
from sparsec.costs.gpu_work import Problem, count_work
from sparsec.formats.cuda import Csr, DenseRows, Load
from sparsec.schedules.cuda.layer import schedules_for
from tests.cuda import models


def run_bundle(folder: Path, **environment):
    """Where neither the compiler nor TVM can be imported, and both peers are broken."""
    hidden = folder.parent / "hidden"
    hidden.mkdir(exist_ok=True)
    for package in ("tvm", "tvm_ffi", "onnx"):
        (hidden / f"{package}.py").write_text("raise ImportError")
    (hidden / "torch.py").write_text("raise OSError('libcudnn.so.9: cannot open shared object file')")
    (hidden / "onnxruntime.py").write_text(
        "def get_available_providers(): return ['CUDAExecutionProvider']\n"
        "def InferenceSession(*_, **__): raise Exception('Unsupported model IR version')"
    )
    environment = os.environ | {"PYTHONPATH": str(hidden), **environment}
    command = [sys.executable, "-m", "device", "--repeats=1"]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)


def test_the_bundle_goes_on_after_a_fault_and_its_results_can_be_fitted(emulator, monkeypatch, tmp_path):
    def break_dense_rows(source, gpu):
        return emulator.compile_source(
            source if "starts" in source or "mma" in source else source.replace("result[", "result[1 + "), gpu
        )

    folder, (model, inputs) = tmp_path / "bundle", models.two_of_four_stack(16, 1)
    whole = [("stack", model, inputs(40), {"format": "2:4", "input_shapes": {"x": (40, 16)}})]
    monkeypatch.setattr(nvcc, "compile_source", break_dense_rows)
    bundle.write_bundle(folder, "sm_90", [DenseRows(), Csr()], [((9, 40), (1, 3), "timed")], iter(whole))

    done = run_bundle(folder)
    assert done.returncode == 1 and "32 answers checked, 1 failures" in done.stdout, done
    results = json.loads((folder / "results.json").read_text())
    (failure,) = (record for record in results["records"] if "failure" in record)
    assert failure["name"].startswith("dense rows") and "write out of bounds" in failure["failure"]
    assert "stack against onnxruntime: not measured" in done.stdout
    assert "note: onnxruntime: Unsupported model IR version" in done.stdout
    assert set(fit.fit(results, json.loads(PRICES.read_text()))[1]) == {"subwarps_sparse_f32", "rows_sparse_f32"}

    done = run_bundle(folder, SPARSEC_CUDA_DRIVER=str(tmp_path / "none"))
    assert done.returncode == 1 and done.stderr.startswith("this module needs an NVIDIA GPU")


def test_the_bundle_checks_norms(emulator, tmp_path):
    bundle.write_bundle(tmp_path / "bundle", "sm_90", [DenseRows()], [((9, 40), (5,), "normed")], iter(()))
    done = run_bundle(tmp_path / "bundle")
    assert done.returncode == 0 and "4 answers checked, 0 failures" in done.stdout, done


def test_fitting_finds_the_prices_that_made_the_times():
    present, rng, records = json.loads(PRICES.read_text()), np.random.default_rng(0), []
    unit = present["nanoseconds"]["subwarps_sparse_f32"]
    true = {kind: price * factor for (kind, price), factor in zip(unit.items(), (2, 0.5, 3, 0.4, 1, 1.5), strict=True)}
    schedule = schedules_for(Csr())[0]
    for outputs, inputs, tokens in (2 ** rng.integers([7, 7, 0], 14, (200, 3))).tolist():
        load = Load(outputs * inputs * int(rng.integers(1, 9)) // 10, outputs * inputs // 10, inputs // 10)
        work = count_work(schedule, load, Problem(outputs, inputs, tokens))
        seconds = 1e-9 * sum(true[kind] * count for kind, count in work.items())
        case = {"shape": [outputs, inputs], "tokens": tokens, "load": asdict(load)}
        records.append({"name": schedule.name, "seconds": seconds, **case})
    records.append(records[0] | {"seconds": 1e-12, "error": 1, "tolerance": 0})  # a wrong answer's time means nothing
    fitted, _ = fit.fit({"device": "made up", "records": records}, present)
    assert fitted["nanoseconds"]["subwarps_sparse_f32"] == pytest.approx(true, rel=0.05)
    assert fitted["nanoseconds"]["mma_dense_f16"] == present["nanoseconds"]["mma_dense_f16"]
    assert fitted["device"] == "made up"


def test_the_summary_takes_the_fastest_schedule_that_is_right():
    case = {"shape": [4096, 4096], "half": True, "pattern": "2:4", "tokens": 4096, "tolerance": 0.1}
    times = {"nm2:4_slow": (8, 0), "nm2:4_fast": (5, 0), "nm2:4_wrong": (1, 1), "cublas": (4, 0)}
    records = [case | {"name": name, "seconds": s, "error": e} for name, (s, e) in times.items()]
    lines = list(summary([*records, case | {"name": "cublas", "seconds": 1, "peer_error": 1}]))
    assert lines[0] == "4 answers checked, 1 failures"
    assert "2:4 fp16, 4096x4096, against cublas: 0.80x, target 1.0x MISSED" in lines
