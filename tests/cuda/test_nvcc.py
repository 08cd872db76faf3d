"""What NVIDIA's own compiler makes of the kernels, and what a user with no GPU sees."""

import re
from types import SimpleNamespace

import pytest

import sparsec
from benchmarks.gpu.trials import trial_function
from sparsec.backend.cuda import nvcc
from sparsec.backend.cuda.source import cuda_source
from sparsec.backend.cuda.split import Splitter
from sparsec.formats.cuda import Bitmask, Blocks, Codes, Csr, Deltas, DenseRows, Fragments, TwoOfFour, gpu_formats
from sparsec.hardware import Gpu
from sparsec.schedules.cuda.attention.tiles import LARGEST_HEAD
from sparsec.schedules.cuda.layer import schedules_for
from sparsec.schedules.cuda.tensor_cores import TensorCores
from tests.cuda import models
from tests.graphs import Graph

pytestmark = pytest.mark.usefixtures("toolkit")
NORMED, _ = models.normed(4096)


def assert_no_spills(report, architectures):
    for architecture in architectures:
        assert f"for '{architecture}'" in report
    frames = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads", report)
    assert set(frames) == {("0", "0", "0")}
    assert not re.findall(r".*(?:warning|Performance Loss).*", report)


def source_of(schedules, epilogue):
    splitter = Splitter()
    for schedule in schedules:
        splitter.host_part(trial_function(schedule, 4096, 4096, epilogue))
    return cuda_source(splitter.kernels)


def compile_schedules(schedules, arch, epilogue=()):
    binary = nvcc.compile_source(source_of(schedules, epilogue), Gpu(arch))
    assert_no_spills(binary.report, arch.split(","))
    return binary.ptx


@pytest.mark.parametrize("half", [False, True])
def test_the_largest_tile_of_each_family(half):
    formats = [Fragments(half=half), DenseRows(half=half), Csr(half=half), Csr(half=half, split=True)]
    formats += [Blocks(half=half, rows=64), Blocks(half=half, rows=16, uniform=True), *[TwoOfFour(half=True)] * half]
    schedules = [schedules_for(stored)[0] for stored in formats] + schedules_for(Csr(half=half))[-1:]
    ptx = compile_schedules(schedules, "sm_80,sm_90")
    assert ("f32.f16.f16.f32" if half else "f32.tf32.tf32.f32") in ptx
    assert all(word in ptx for word in ("cp.async", "ldmatrix", "shfl.sync", "ld.global.nc.v4"))


def test_expanding_and_widening_spill_nothing():
    formats = [Bitmask(), Bitmask(half=True, codes=Codes("int8")), Fragments(codes=Codes("uint4", 32))]
    formats += [Fragments(half=True, codes=Codes("uint4", 16)), TwoOfFour(half=True, codes=Codes("uint8", 32))]
    ends = [
        each
        for stored in formats
        for each in schedules_for(stored)
        if each.tokens == 1 or each == schedules_for(stored)[0]
    ]
    compile_schedules([*ends, *schedules_for(Deltas(half=True))[1:3]], "sm_80,sm_90")


@pytest.mark.parametrize("epilogue", [(), NORMED], ids=["plain", "normed"])
def test_wgmma_is_not_serialised(epilogue):
    formats = [
        Fragments(half=True),
        TwoOfFour(half=True),
        *[Fragments(half=True, codes=Codes("uint4", 32))] * (not epilogue),
    ]
    schedules = [each for stored in formats for each in schedules_for(stored, True)]
    ptx = compile_schedules([each for each in schedules if each.family == "wgmma"], "sm_90a", epilogue)
    assert "wgmma.mma_async.sp" in ptx


def test_a_norm_spills_nothing_and_reads_no_stale_cache():
    formats = [Fragments(), Fragments(half=True), TwoOfFour(half=True), Blocks(rows=64), Csr(split=True), DenseRows()]
    schedules = [schedules_for(stored)[0] for stored in formats]
    ptx = compile_schedules(schedules, "sm_80,sm_90", NORMED)
    assert ptx.count("ld.acquire.gpu") >= len(schedules)
    assert "__restrict__ exchanged" not in source_of(schedules[-1:], NORMED)


@pytest.mark.parametrize(("precision", "numbers"), [(32, "tf32"), (16, "f16")])
def test_the_largest_head_on_tensor_cores_spills_nothing(tmp_path, precision, numbers):
    g = Graph(opset=23)
    operands = (g.input(name, [1, 2, "tokens", LARGEST_HEAD]) for name in "qkv")
    sparsec.compile(
        g.model(g.op("Attention", *operands, is_causal=1)),
        "cuda",
        "sm_80,sm_90",
        verify=False,
        dump_ir=tmp_path,
        precision=precision,
    )
    assert_no_spills(next(tmp_path.rglob("ptxas.txt")).read_text(), ["sm_80", "sm_90"])
    assert f"f32.{numbers}.{numbers}.f32" in next(tmp_path.rglob("kernels.ptx")).read_text()


def test_every_tile_fits_the_shared_memory_of_every_gpu_that_may_run_it():
    for stored in (
        each
        for half in (False, True)
        for grouped in (None, Codes("uint8", 16))
        for each in gpu_formats(half, None, grouped)
    ):
        for schedule in schedules_for(stored, wgmma=True):
            if isinstance(schedule, TensorCores):
                static = 1 << 10  # a norm's, padded to the ring's alignment
                most = (227 if schedule.family == "wgmma" else 99) << 10
                assert static + 4 * schedule.shared_words <= most, schedule.name


@pytest.mark.parametrize("make", [models.bert, models.cnn, models.other_operators])
def test_whole_models(make, tmp_path):
    shapes = {models.bert: {"ids": (2, 8), "mask": (2, 8)}, models.cnn: {"image": (1, 3, 18, 18)}}.get(make)
    sparsec.compile(make()[0], "cuda", "sm_80,sm_90", shapes, verify=False, dump_ir=tmp_path)
    assert_no_spills(next(tmp_path.rglob("ptxas.txt")).read_text(), ["sm_80", "sm_90"])


def test_without_a_driver_compiling_warns_and_loading_fails(tmp_path, monkeypatch):
    monkeypatch.setenv("SPARSEC_CUDA_DRIVER", str(tmp_path / "libcuda.so.1"))
    with pytest.warns(sparsec.SparsecWarning, match="not verified.*no CUDA driver"):
        module = sparsec.compile(models.two_of_four_stack(512, 1)[0], "cuda", "sm_80,sm_90", {"x": (256, 512)})
    assert [layer.format for layer in module.layers] == ["nm2:4"]
    module.save(tmp_path / "module")
    assert b"mma.sp" in next((tmp_path / "module").glob("*.so")).read_bytes()
    with pytest.raises(sparsec.ModuleError, match="needs an NVIDIA GPU, and no CUDA driver was found"):
        sparsec.load(tmp_path / "module")


@pytest.mark.parametrize(
    ("options", "message"),
    [({"arch": "sm_75"}, "too old"), ({"arch": "sm_99"}, "choose from sm_80"), ({"sparse_inputs": ["x"]}, "CPU only")],
)
def test_options_that_a_gpu_cannot_take(options, message):
    with pytest.raises(sparsec.OptionError, match=message):
        sparsec.compile(models.two_of_four_stack(16, 1)[0], "cuda", **options)


@pytest.mark.parametrize(
    ("release", "message"), [("release 11.8, V11.8.89", "release 11.8; install"), ("", "no known")]
)
def test_an_old_nvcc_is_refused(tmp_path, monkeypatch, release, message):
    program = tmp_path / "bin" / "nvcc"
    program.parent.mkdir()
    program.write_text(f"#!/bin/sh\necho '{release}'\n")
    program.chmod(0o755)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with pytest.raises(sparsec.ToolchainError, match=message):
        sparsec.compile(models.two_of_four_stack(16, 1)[0], "cuda")


def test_a_missing_nvcc_is_named(monkeypatch):
    monkeypatch.setattr(nvcc, "shutil", SimpleNamespace(which=lambda _: None))
    with pytest.raises(sparsec.ToolchainError, match="needs nvcc"):
        sparsec.compile(models.two_of_four_stack(16, 1)[0], "cuda")
