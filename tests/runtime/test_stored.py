"""Modules of every format version still load. Never compile those in stored/ again: add one for each new version.

Each is `tests.modules.small_model` for x86-64-v2. Beside it are inputs, and onnxruntime's first output for them.
"""

import platform
from pathlib import Path

import numpy as np
import pytest

import sparsec
from sparsec import hardware
from sparsec.runtime.manifest import FORMAT_VERSION
from tests.modules import build_c_program, run_c_example

STORED = Path(__file__).with_name("stored")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 CPU")
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_module_runs_from_python_and_from_c(version, tmp_path):
    feed = dict(np.load(STORED / f"format-{version}.npz"))
    right = feed.pop("right")
    module = sparsec.load(STORED / f"format-{version}.sparsec")
    assert [(layer.name, layer.format) for layer in module.layers] == [("up", "csr"), ("down", "csr")]
    np.testing.assert_allclose(module.run(None, feed)[0], right, atol=1e-4)

    folder = tmp_path / "model.sparsec"
    module.save(folder, standalone=True)
    program = build_c_program(folder / "examples/run.c", folder, hardware.host_triple())
    np.testing.assert_allclose(run_c_example(program, folder, module, feed)[0], right, atol=1e-4)
