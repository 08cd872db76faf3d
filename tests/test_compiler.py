"""`sparsec.compile` as a whole: its options, its failures and what it leaves behind."""

import gc
import os
import resource
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tvm

import sparsec
from sparsec import progress
from sparsec.passes import pipeline
from sparsec.sparsity.matrix import Matrix
from tests.modules import assert_right, run_python, small_feed, small_model, small_module


@pytest.mark.parametrize(
    "option",
    [
        {"target": "gpu"},
        {"arch": "pentium"},
        {"arch": "sm_90"},
        {"arch": []},
        {"arch": 3},
        {"input_shapes": [(1, 48)]},
        {"input_shapes": {"x": "1x48"}},
        {"input_shapes": {"x": (-1, 48)}},
        {"input_shapes": {"x": (1.5, 48)}},
        {"format": None},
        {"layer_formats": {"up": 1}},
        {"fuse": "no"},
        {"fuse": np.ones(2)},
        {"threads": 0},
        {"threads": True},
        {"threads": 1.5},
        {"weights": "fp8"},
        {"tune_budget": float("nan")},
        {"dump_ir": 1},
        {"dump_ir": "a\0"},
    ],
    ids=repr,
)
def test_a_bad_option_is_named(option):
    with pytest.raises(sparsec.OptionError, match=next(iter(option))):
        sparsec.compile(small_model(), **option)


def test_a_fixed_shape_is_reported_and_enforced():
    module = sparsec.compile(small_model(), input_shapes={"x": (5, 48), "ids": [5]})
    assert [port.shape for port in (*module.get_inputs(), *module.get_outputs())] == [[5, 48], [5], [5, 24], [5, 48]]
    assert_right(module.run(None, small_feed(5)), small_feed(5))
    with pytest.raises(sparsec.InputError, match=r"has size 6 .* needs 5"):
        module.run(None, small_feed(6))


def test_the_same_input_gives_the_same_files_quietly(tmp_path):
    """In another process, with other hash seeds and no cached objects."""
    (tmp_path / "model.onnx").write_bytes(small_model().SerializeToString())
    (tmp_path / "temporary").mkdir()
    script = """
        import logging, os, sys, sparsec
        os.dup2(1, 2)
        hook = sys.excepthook
        sparsec.compile(sys.argv[1], threads=2).save(sys.argv[2])
        assert sys.excepthook is hook and not logging.root.handlers
    """
    variables = {"PYTHONHASHSEED": "7", "SPARSEC_CACHE_DIR": "", "TMPDIR": str(tmp_path / "temporary")}
    assert run_python(script, tmp_path / "model.onnx", tmp_path / "there", **variables) == ""
    assert not any((tmp_path / "temporary").iterdir())
    small_module().save(tmp_path / "here")
    here, there = ({p.name: p.read_bytes() for p in (tmp_path / name).iterdir()} for name in ("here", "there"))
    assert here == there


def test_it_reports_progress_and_writes_each_stage(tmp_path):
    stages = []
    with progress.listening(lambda stage, done, total: stages.append(stage)):
        module = sparsec.compile(small_model(), verify=False, dump_ir=tmp_path)
    assert list(dict.fromkeys(stages))[:4] == ["reading", "importing", "planning", "lowering"]
    written = sorted(path.name for path in tmp_path.iterdir())
    assert written == [
        "0-imported.py",
        "1-planning",
        "2-lowering",
        "3-code",
        "general-1",
    ]  # for a batch that broadcasts
    assert "sparsec_main" in (tmp_path / "3-code/host.py").read_text()
    for kernel in module.time_kernels(small_feed()):
        assert f"{kernel.symbol}:" in (tmp_path / f"3-code/{kernel.symbol}.s").read_text()


def test_a_missing_compiler_is_found_out_first_and_names_its_package(monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", os.devnull)
    with pytest.raises(sparsec.ToolchainError, match="apt install gcc"):
        sparsec.compile("not even read.onnx")


def test_a_linker_that_fails_names_its_package(monkeypatch):
    monkeypatch.setenv("CC", "false")
    with pytest.raises(sparsec.ToolchainError, match="apt install gcc binutils"):
        sparsec.compile(small_model())


@pytest.mark.parametrize("room", [4 << 10, 64 << 10])
def test_a_compile_with_no_room_for_files_is_an_error(room):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, before[1]))
    try:
        with pytest.raises(sparsec.SparsecError, match="cannot write"):
            sparsec.compile(small_model(), verify=False)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_threads_may_compile_at_once():
    def check(seed):
        assert_right(sparsec.compile(small_model(seed)).run(None, small_feed()), small_feed(), seed)

    with ThreadPoolExecutor(3) as compilers:
        list(compilers.map(check, (3, 4, 5)))


def test_a_fault_in_a_pass_names_the_pass(monkeypatch):
    broken = tvm.transform.module_pass(lambda module, context: 1 / 0, opt_level=0, name="Broken")
    monkeypatch.setattr(pipeline, "lowering_passes", lambda options, device: [broken])
    with pytest.raises(sparsec.UnsupportedError, match=r"the pass Broken failed.*division by zero"):
        sparsec.compile(small_model())


def test_compiling_keeps_no_weights():
    def matrices():
        gc.collect()
        return sum(type(each) is Matrix for each in gc.get_objects())

    before = matrices()
    sparsec.compile(small_model(6))
    assert matrices() <= before
