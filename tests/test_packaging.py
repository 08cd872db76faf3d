"""The wheel, and an install from git, each work away from the checkout. Both borrow this environment's packages."""

import os
import re
import shutil
import site
import sys
import zipfile

import numpy as np
import pytest

from tests.modules import ROOT, assert_right, run_program, small_feed, small_model

PIP = (sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check")
OFFLINE = ("--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir")


@pytest.fixture
def checkout(tmp_path):
    leftovers = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist", "downloads")
    shutil.copytree(ROOT, tmp_path / "checkout", symlinks=True, ignore=leftovers)
    shutil.copy(ROOT / ".gitignore", tmp_path / "checkout")
    return tmp_path / "checkout"


def install_and_use(requirement, checkout):
    folder = checkout.parent
    run_program(sys.executable, "-m", "venv", "--without-pip", folder / "venv")
    (packages,) = folder.glob("venv/lib/python*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))  # without their editable installs
    clean = {"PATH": os.environ["PATH"], "HOME": os.environ.get("HOME", str(folder))}
    python = folder / "venv/bin/python"
    run_program(python, *PIP[1:], "install", *OFFLINE, "--no-compile", "--ignore-installed", requirement, env=clean)
    shutil.rmtree(checkout)

    (folder / "model.onnx").write_bytes(small_model().SerializeToString())
    np.savez(folder / "in.npz", **small_feed())
    run_program(folder / "venv/bin/sparsec", "compile", "model.onnx", "--standalone", cwd=folder, env=clean)
    run_program(python, "model.sparsec/examples/run.py", "in.npz", "out.npz", cwd=folder, env=clean)
    assert_right(np.load(folder / "out.npz").values(), small_feed())
    assert (folder / "model.sparsec/licenses/sparsec.txt").read_text() == (ROOT / "LICENSE").read_text()


def test_the_wheel_holds_the_whole_package_and_nothing_else(checkout, tmp_path):
    sources = {str(path.relative_to(checkout)) for path in checkout.glob("sparsec/**/*") if path.is_file()}
    build_sdist = "import setuptools.build_meta as backend; backend.build_sdist('..')"
    run_program(sys.executable, "-c", build_sdist, cwd=checkout)
    run_program(*PIP, "wheel", *OFFLINE, *tmp_path.glob("*.tar.gz"), cwd=tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == sources
    install_and_use(wheel, checkout)


def test_an_install_from_git(checkout):
    git = ("git", "-C", checkout, "-c", "user.name=test", "-c", "user.email=test@example.com")
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "all"]):
        run_program(*git, *command)
    install_and_use(f"git+{checkout.as_uri()}", checkout)


@pytest.mark.parametrize("system", ["darwin", "win32"])
def test_another_system_is_told_of_wsl_and_containers(system):
    script = f"import sys; sys.platform = {system!r}; import sparsec"
    said = run_program(sys.executable, "-c", script, status=1, cwd=ROOT).stderr
    assert re.search(rf"ImportError: sparsec runs only on Linux, and this is {system}.*WSL.*container", said)
