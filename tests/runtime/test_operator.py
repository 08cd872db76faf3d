"""A standalone module as onnxruntime's custom operator, with no sparsec in the process."""

import subprocess
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from sparsec.runtime import standalone as package
from tests.modules import ROOT, VOCABULARY, assert_right, run_program, small_feed, small_module

DECLARATIONS = r"""
#include <onnxruntime_c_api.h>
#include "onnxruntime.h"
#define SAME(first, second) _Static_assert(__builtin_types_compatible_p(typeof(first), typeof(second)), #first);
#define EQUAL(first, second) _Static_assert((long)(first) == (long)(second), #first);
#define PLACED(place, result, name, ...) \
  EQUAL(offsetof(OrtApi, name), place * sizeof(void*)) SAME(((OrtApi*)0)->name, ((Api*)0)->name)
API_FUNCTIONS(PLACED)
#define MEMBER(result, name, ...) \
  EQUAL(offsetof(OrtCustomOp, name), offsetof(Operator, name)) SAME(((OrtCustomOp*)0)->name, ((Operator*)0)->name)
OPERATOR_FUNCTIONS(MEMBER)
#define NUMBERED(number, name, numpy) EQUAL(ONNX_TENSOR_ELEMENT_DATA_TYPE_##name, number)
ELEMENT_TYPES(NUMBERED)
EQUAL(offsetof(OrtApiBase, GetApi), offsetof(ApiBase, GetApi)) SAME(((OrtApiBase*)0)->GetApi, ((ApiBase*)0)->GetApi)
EQUAL(ORT_FAIL, FAILED) EQUAL(ORT_INVALID_ARGUMENT, INVALID_ARGUMENT) EQUAL(OrtMemTypeDefault, DEFAULT_MEMORY)
EQUAL(ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED, ANY_TYPE) EQUAL(INPUT_OUTPUT_VARIADIC, VARIADIC)
"""


@pytest.fixture(scope="module")
def headers():
    """Debian's, or conda-forge's where .ci/run puts them."""
    for folder in (Path("/usr/include/onnxruntime"), ROOT / ".venv-onnxruntime/include"):
        for header in folder.rglob("onnxruntime_c_api.h"):
            return header.parent
    pytest.skip("onnxruntime's C headers are not installed")


def open_session(library_of, file_of, threads="1"):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("sparsec.threads", threads)
    options.register_custom_ops_library(str(library_of / "lib/libsparsec.so"))
    return onnxruntime.InferenceSession(file_of / "model.onnx", options, enable_fallback=False)


def test_the_declarations_are_those_of_onnxruntime_s_header(headers):
    includes = [f"-I{headers}", f"-I{Path(package.__file__).parent}/loader"]
    run_program("gcc", *includes, "-Werror", "-fsyntax-only", "-xc", "-", input=DECLARATIONS)


def test_a_c_program_runs_it_through_onnxruntime(headers, standalone, tmp_path):
    (library,) = Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.*")
    (tmp_path / "libonnxruntime.so.1").symlink_to(library)
    source = Path(__file__).with_name("session.c")
    run_program("gcc", f"-I{headers}", source, library, f"-Wl,-rpath,{tmp_path}", "-o", tmp_path / "session")
    assert (standalone / "model.onnx").stat().st_size < 1000

    def run(feed):
        given = feed["x"].tobytes() + feed["ids"].tobytes()
        return subprocess.run(["./session", standalone.name, "70"], input=given, capture_output=True, cwd=tmp_path)

    done = run(small_feed())
    assert done.returncode == 0, done.stderr
    outputs = np.split(np.frombuffer(done.stdout, np.float32), [70 * 24])
    assert_right([output.reshape(70, -1) for output in outputs], small_feed())
    said = run(small_feed() | {"ids": np.full(70, VOCABULARY)}).stderr.decode()
    assert said.startswith("error 2:")
    assert f"{VOCABULARY} is out of range" in said


def test_each_library_serves_its_own_folder_and_checks_it(standalone, tmp_path):
    other = tmp_path / "other"
    small_module(1).save(other, standalone=True)
    sessions = [open_session(folder, folder) for folder in (standalone, other)]
    for seed, session in enumerate(sessions):
        assert_right(session.run(None, small_feed()), small_feed(), seed)
    with pytest.raises(Exception, match="of another module"):
        open_session(standalone, other)
    with pytest.raises(Exception, match="must be a whole number, not 'many'"):
        open_session(other, other, "many")
    (other / "weights.bin").unlink()
    with pytest.raises(Exception, match=r"weights\.bin is missing"):
        open_session(other, other)
