import re
import shutil

import pytest

from sparsec.backend.cuda import nvcc
from sparsec.errors import ToolchainError
from tests.cuda.emulator import Emulator


@pytest.fixture(scope="session")
def toolkit():
    try:
        nvcc.find_nvcc()
    except ToolchainError:
        pytest.skip("needs nvcc")
    if not shutil.which("g++"):
        pytest.skip("needs g++, as nvcc does")


@pytest.fixture(scope="session")
def built_emulator(toolkit, tmp_path_factory):
    return Emulator(tmp_path_factory.mktemp("emulator"))


@pytest.fixture
def emulator(built_emulator, monkeypatch):
    """While it lasts, modules that are compiled for CUDA run on the emulator."""
    monkeypatch.setattr(nvcc, "compile_source", built_emulator.compile_source)
    monkeypatch.setenv("SPARSEC_CUDA_DRIVER", str(built_emulator.driver_path))
    return built_emulator


@pytest.fixture
def damage(emulator, monkeypatch):
    """After `damage(pattern, replacement)`, each CUDA source is changed so before the emulator gets it."""

    def damage(pattern, replacement):
        def compile_damaged(source, gpu):
            damaged, count = re.subn(pattern, replacement, source)
            assert count
            return emulator.compile_source(damaged, gpu)

        monkeypatch.setattr(nvcc, "compile_source", compile_damaged)

    return damage
