"""A standalone folder runs from Python and from C where sparsec is not installed."""

import os
import re
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest

import sparsec
from sparsec import hardware
from tests.modules import (
    ROOT,
    assert_right,
    build_c_program,
    run_c_example,
    run_program,
    small_feed,
    small_module,
)

STRESS = Path(__file__).with_name("stress.c")


@pytest.fixture
def bare_python(tmp_path):
    """An interpreter that can import numpy, and no other package."""
    run_program(sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare")
    (packages,) = (tmp_path / "bare").glob("lib/python*/site-packages")
    for part in Path(np.__file__).parent.parent.glob("numpy*"):
        (packages / part.name).symlink_to(part)
    python = tmp_path / "bare/bin/python"
    assert "No module named 'sparsec'" in run_program(python, "-c", "import sparsec", status=1, env={}, cwd="/").stderr
    return python


def test_python_needs_only_numpy(standalone, bare_python, tmp_path):
    moved = standalone.rename(tmp_path / "a new place")
    np.savez(tmp_path / "in.npz", **small_feed())
    run_program(bare_python, moved / "examples/run.py", "in.npz", "out.npz", env={}, cwd=tmp_path)
    assert_right(np.load(tmp_path / "out.npz").values(), small_feed())

    (moved / "weights.bin").write_bytes(b"short")
    said = run_program(bare_python, moved / "examples/run.py", status=1, env={}, cwd=tmp_path).stderr
    assert "weights.bin has 5 bytes" in said
    assert "Traceback" not in said


def test_the_readme_s_commands_work(standalone, bare_python, tmp_path):
    blocks = re.findall(r"```(\w+)\n(.*?)```", (standalone / "README.md").read_text(), re.DOTALL)
    assert [language for language, _ in blocks] == ["python", "sh", "sh", "sh"]
    environment = {"PATH": f"{bare_python.parent}:{os.environ['PATH']}"}
    for language, code in blocks:
        printed = run_program(
            *(["sh", "-e"] if language == "sh" else [bare_python]), "-c", code, env=environment, cwd=tmp_path
        )
        assert ("'ids'" if language == "python" else "float32 [1, 24]") in printed.stdout


@pytest.mark.parametrize("language", ["-xc -std=c99", "-xc++ -std=c++11"])
def test_the_c_example_gives_the_right_answers(standalone, language):
    flags = shlex.split(f"{language} -Wall -Wextra -pedantic -Werror")
    program = build_c_program(standalone / "examples/run.c", standalone, hardware.host_triple(), *flags)
    for batch in (0, 3, 70):
        assert_right(run_c_example(program, standalone, small_module(), small_feed(batch)), small_feed(batch))


def test_c_callers_may_use_threads_and_fork(standalone):
    program = build_c_program(STRESS, standalone, hardware.host_triple(), "-pthread")
    assert run_program(program, standalone, "fork", env={}).stdout == "right\n"


def test_the_libraries_need_only_the_c_library(standalone):
    for library in standalone.rglob("*.so"):
        needed = re.findall(r"NEEDED.*\[(.*?)\.so", run_program("readelf", "-d", library).stdout)
        assert "libc" in needed
        assert all(name in ("libc", "libm", "libdl", "libpthread") or name.startswith("ld-linux") for name in needed)


def test_it_holds_the_licence_and_is_still_a_module(standalone):
    assert (standalone / "licenses/sparsec.txt").read_text() == (ROOT / "LICENSE").read_text()
    assert_right(sparsec.load(standalone).run(None, small_feed()), small_feed())


def test_saving_over_it_deletes_only_its_own_files(standalone):
    (standalone / "python/sparsec_runtime/__pycache__").mkdir()
    (standalone / "examples/mine.c").write_text("int main() {}")
    with pytest.raises(sparsec.ModuleError, match=r"examples/mine\.c"):
        small_module().save(standalone)
    (standalone / "examples/mine.c").unlink()
    sparsec.load(standalone).save(standalone)
    assert sorted(path.suffix for path in standalone.iterdir()) == [".bin", ".json", ".so"]
