"""Cross-compiled modules and variants, under qemu."""

import os
import platform

import pytest

import sparsec
from sparsec import hardware
from tests.modules import (
    assert_right,
    build_c_program,
    emulator,
    run_c_example,
    run_emulated,
    run_program,
    run_python,
    small_feed,
    small_model,
    small_module,
)
from tests.runtime.test_standalone import STRESS

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 CPU")

X86, ARM = "x86_64-linux-gnu", "aarch64-linux-gnu"
ALL_X86 = "x86-64-v2,x86-64-v3,x86-64-v4"


def test_an_arm_module_gives_the_right_answers():
    feeds = [small_feed(batch) for batch in (0, 1, 19, 130)]
    for outputs, feed in zip(run_emulated(small_module(arch="aarch64"), *feeds, cpu="cortex-a53"), feeds, strict=True):
        assert_right(outputs, feed)


def test_the_arm_runtime_takes_many_threads(tmp_path):
    folder = tmp_path / "model.sparsec"
    small_module(arch="aarch64").save(folder, standalone=True)
    program = build_c_program(STRESS, folder, ARM, "-pthread")
    assert run_program(*emulator(ARM, "cortex-a53"), program, folder).stdout == "right\n"


def test_a_module_for_another_machine_is_saved_but_not_verified_or_run(tmp_path):
    with pytest.warns(sparsec.SparsecWarning, match="not verified.*aarch64"):
        module = sparsec.compile(small_model(), arch="aarch64-dotprod")
    assert [layer.name for layer in module.layers] == ["up", "down"]
    folder = tmp_path / "model.sparsec"
    module.save(folder, standalone=True)
    with pytest.raises(sparsec.ModuleError, match="compiled for aarch64"):
        module.run(None, small_feed())
    with pytest.raises(sparsec.ModuleError, match="compiled for aarch64"):
        sparsec.load(folder)
    program = build_c_program(folder / "examples/run.c", folder, ARM)
    assert "lacks asimddp" in run_program(*emulator(ARM, "cortex-a53"), program, folder, status=1).stderr


def test_c_chooses_a_variant_that_the_processor_can_run(tmp_path):
    folder, module = tmp_path / "model.sparsec", small_module(arch=ALL_X86)
    module.save(folder, standalone=True)
    assert len(list(folder.glob("module-*.so"))) == 3
    program = build_c_program(folder / "examples/run.c", folder, X86)
    for cpu in ("Nehalem", "Haswell"):
        assert_right(run_c_example(program, folder, module, small_feed(), emulator(X86, cpu)), small_feed())
    said = run_program(*emulator(X86, "core2duo"), program, folder, status=1).stderr
    assert "lacks popcnt, sse4_1, sse4_2" in said


def test_python_chooses_a_variant_or_names_what_is_missing(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENBLAS_CORETYPE", "Haswell")
    small_module(arch=ALL_X86).save(tmp_path / "all")
    small_module(arch="x86-64-v3").save(tmp_path / "one")
    script = """
        import sys, numpy, sparsec
        module = sparsec.load(sys.argv[1])
        print(module.arch, module.run(None, {"x": numpy.ones((9, 48), "f"), "ids": [1] * 9})[0].shape)
        try:
            sparsec.load(sys.argv[2])
        except sparsec.ModuleError as error:
            print(error)
    """
    printed = run_python(script, tmp_path / "all", tmp_path / "one", launcher=emulator(X86, "Nehalem"))
    assert printed.startswith("x86-64-v2 (9, 24)")
    assert "this processor lacks abm, avx, avx2" in printed


def test_the_fastest_variant_is_chosen_here():
    module = small_module(arch=ALL_X86)
    assert module.arch == hardware.host_cpu().arch.removesuffix("-vnni")
    assert_right(module.run(None, small_feed()), small_feed())


def test_a_missing_cross_compiler_names_its_package(monkeypatch):
    monkeypatch.setenv("PATH", os.devnull)
    with pytest.raises(sparsec.ToolchainError, match="apt install gcc-aarch64-linux-gnu"):
        sparsec.compile(small_model(), arch="aarch64")
