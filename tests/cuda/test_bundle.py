"""The GPU bundle and the fitting script, with the emulator in the GPU's place."""

import json
import os
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest

from benchmarks.gpu import fit, networks
from benchmarks.gpu.bundle import Bundle
from benchmarks.gpu.device.cases import described
from benchmarks.gpu.device.summary import BERT_BASE, summary
from benchmarks.gpu.device.whole import time_pytorch
from sparsec.backend.cuda import nvcc
from sparsec.costs.gpu import PRICES
from sparsec.costs.gpu_work import Problem, count_work
from sparsec.formats.cuda import Codes, Csr, DenseRows, Load
from sparsec.schedules.cuda.layer import schedules_for
from tests.graphs import onnxruntime_outputs

SANITIZER = """#!/bin/sh
tool=$2 log=$4; shift 6; "$@" || exit 1
if [ $tool = memcheck ]; then echo '========= ERROR SUMMARY: 0 errors' > $log; else echo "$SAID" > $log; fi
"""


def start_bundle(folder: Path, *arguments, torch="raise OSError('no libcudnn.so.9')", **environment):
    """Where neither the compiler nor TVM can be imported, and both peers are broken."""
    hidden = folder.parent / "hidden"
    hidden.mkdir(exist_ok=True)
    for package in ("tvm", "tvm_ffi", "onnx", "ml_dtypes"):
        (hidden / f"{package}.py").write_text("raise ImportError")
    (hidden / "torch.py").write_text(torch)
    (hidden / "onnxruntime.py").write_text(
        "def get_available_providers(): return ['CUDAExecutionProvider']\n"
        "def InferenceSession(*_, **__): raise Exception('Unsupported model IR version')"
    )
    environment = os.environ | {"PYTHONPATH": str(hidden), **environment}
    command = [sys.executable, "-m", "device", "--repeats=1", *arguments]
    return subprocess.Popen(
        command, cwd=folder, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def run_bundle(*arguments, **settings):
    process = start_bundle(*arguments, **settings)
    streams = process.communicate()
    return subprocess.CompletedProcess(process.args, process.returncode, *streams)


def results_in(folder):
    return json.loads((folder / "results.json").read_text())


def test_the_bundle_goes_on_after_a_fault_and_its_results_can_be_fitted(emulator, monkeypatch, tmp_path):
    def break_dense_rows(source, gpu):
        return emulator.compile_source(source.replace("result[", "result[1 + "), gpu)

    bundle = Bundle(folder := tmp_path / "bundle", "sm_90")
    bundle.stage = "prices"
    with monkeypatch.context() as patch:
        patch.setattr(nvcc, "compile_source", break_dense_rows)
        bundle.add_products([DenseRows()], (9, 40), (1, 3))
    bundle.add_products([Csr(codes=Codes("int8"))], (9, 40), (1, 3))
    bundle.add_model(networks.stack("stack", "2:4", 16, 1, 4))

    done = run_bundle(folder)
    assert done.returncode == 1 and "32 answers checked, 1 failures" in done.stdout, done
    (failure,) = (record for record in results_in(folder)["records"] if "failure" in record)
    assert failure["name"].startswith("dense rows") and "write out of bounds" in failure["failure"]
    assert f"{BERT_BASE}, against PyTorch compiled: not measured" in done.stdout
    assert "note: onnxruntime: Unsupported model IR version" in done.stdout
    assert "note: peers: PyTorch with CUDA is not installed" in done.stdout
    fitted = fit.fit(results_in(folder), json.loads(PRICES.read_text()))
    assert set(fitted[1]) == {"subwarps_sparse_f32", "rows_sparse_f32"}

    done = run_bundle(folder, SPARSEC_CUDA_DRIVER=str(tmp_path / "none"))
    assert done.returncode == 1 and done.stderr.startswith("this module needs an NVIDIA GPU")


def test_the_bundle_ends_in_its_time_and_writes_results_as_they_come(tmp_path):
    bundle = Bundle(folder := tmp_path / "bundle", "sm_90")
    bundle.add("peer", "a slow peer", half=True, most_seconds=0.1)
    bundle.add("peer", "another", half=True)
    process = start_bundle(folder, "--minutes=0.1", torch="import time; time.sleep(600)")
    assert any("another" in line for line in process.stderr)
    assert results_in(folder)["records"][0] == {"name": "a slow peer", "note": "it did not end in its time"}
    said, _ = process.communicate()
    assert process.returncode == 0 and "note: out of time: 1 jobs are left, of correctness" in said


@pytest.mark.parametrize(
    ("said", "status", "expected"),
    [
        ("========= Error: Race reported between Write access at k+0x70", 1, "FAILED {'name': 'compute-sanitizer race"),
        ("========= Error: Device not supported.", 0, "racecheck: it could not run: ========= Error: Device not"),
    ],
)
def test_the_small_cases_run_under_a_sanitizer(emulator, tmp_path, said, status, expected):
    bundle, program = Bundle(folder := tmp_path / "bundle", "sm_90"), tmp_path / "bin" / "compute-sanitizer"
    bundle.add_products([DenseRows()], (9, 40), (5,), normed=True)
    bundle.add_sanitizer()
    program.parent.mkdir()
    program.write_text(SANITIZER)
    program.chmod(0o755)
    done = run_bundle(folder, PATH=f"{program.parent}:{os.environ['PATH']}", SAID=said)
    assert done.stdout.startswith(f"4 answers checked, {status} failures")
    assert (
        done.returncode == status
        and expected in done.stdout
        and "memcheck: nothing found in 1 of 1 jobs" in done.stdout
    ), done


@pytest.mark.ml
@pytest.mark.parametrize(
    "make", [lambda: networks.encoder("", "2:4", 128, 2, (2, 9)), lambda: networks.stack("", "2:4", 32, 2, 3)]
)
def test_pytorchs_form_of_a_timed_model_is_the_same_model(make):
    import torch

    whole = make()
    job = {"model": "", "network": whole.network, "half": whole.half, "tolerance": 0}
    eager = next(time_pytorch(torch, "cpu", job, whole.feed, onnxruntime_outputs(whole.model, whole.feed), 1))
    assert eager["way"] == "PyTorch eager" and eager["peer_error"] < (2e-3 if whole.half else 1e-5)


def test_fitting_finds_the_prices_that_made_the_times():
    present, rng, records = json.loads(PRICES.read_text()), np.random.default_rng(0), []
    unit = present["nanoseconds"]["subwarps_sparse_f32"]
    true = {kind: price * factor for (kind, price), factor in zip(unit.items(), (2, 0.5, 3, 0.4, 1, 1.5), strict=True)}
    schedule = schedules_for(Csr())[0]
    for outputs, inputs, tokens in (2 ** rng.integers([7, 7, 0], 14, (200, 3))).tolist():
        load = Load(outputs * inputs * int(rng.integers(1, 9)) // 10, outputs * inputs // 10, inputs // 10)
        work = count_work(schedule, load, Problem(outputs, inputs, tokens))
        seconds = 1e-9 * sum(true[kind] * count for kind, count in work.items())
        case = {"shape": [outputs, inputs], "tokens": tokens, "load": asdict(load), "format": described(Csr())}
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
    assert "nm2:4 fp16, 2:4, 4096x4096, 4096 tokens, against cublas: 0.80x, must 1x MISSED, goal 1.7x MISSED" in lines


def test_the_summary_compares_like_with_like_on_whole_models():
    ways = {"graph": 4, "dlpack": 2, "PyTorch eager": 5, "PyTorch compiled": 2.5, "onnxruntime": 6}
    lines = list(summary([{"name": BERT_BASE, "way": way, "seconds": seconds} for way, seconds in ways.items()]))
    assert [line.removeprefix(f"{BERT_BASE}, against ") for line in lines[-3:]] == [
        "PyTorch eager: 2.50x",
        "PyTorch compiled: 1.25x, must 1x met, goal 1.5x MISSED",
        "onnxruntime: 1.50x",
    ]
