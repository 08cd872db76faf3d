import contextlib
import io
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import numpy_helper

from sparsec.errors import InputError
from sparsec.runtime.input_files import read_inputs

IDS, MASK = np.int64([[5, 6, 7]]), np.int32([[1, 1, 0]])
NAMES = ["ids", "in/mask:0"]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("named.npz", **{"in/mask:0": MASK, "ids": IDS})
    np.savez_compressed("unnamed.npz", IDS, MASK)
    np.save("ids.npy", IDS.astype(">i8"))
    np.save("other.npy", np.asfortranarray(MASK))
    (tmp_path / "set").mkdir()
    (tmp_path / "set/input_0.pb").write_bytes(numpy_helper.from_array(IDS).SerializeToString())
    (tmp_path / "set/input_1.pb").write_bytes(numpy_helper.from_array(MASK, NAMES[1]).SerializeToString())


@pytest.mark.parametrize(
    "items",
    [
        ["named.npz"],
        ["unnamed.npz"],
        ["other.npy", "ids.npy"],
        ["in/mask:0=other.npy", "ids=set/input_0.pb"],
        ["set/input_1.pb", "set/input_0.pb"],
        ["set"],
    ],
)
def test_arrays_find_their_inputs(items):
    feeds = read_inputs(items, NAMES)
    assert feeds.keys() == set(NAMES)
    np.testing.assert_array_equal(feeds["ids"], IDS, strict=True)
    np.testing.assert_array_equal(feeds["in/mask:0"], MASK, strict=True)


@pytest.mark.parametrize(
    ("items", "cause"),
    [
        (["gone.npz"], "no such file"),
        (["other.npy"], "NAME=FILE"),
        (["named.npz", "ids.npy"], "given twice"),
        (["idz=ids.npy"], "no input 'idz'"),
        (["ids=named.npz"], "holds 2 arrays"),
        (["."], "folder"),
    ],
)
def test_mistakes(items, cause):
    with pytest.raises(InputError, match=cause):
        read_inputs(items, NAMES)


class Tripwire:
    def __reduce__(self):
        return pytest.fail, ("the file was unpickled",)


def test_nothing_is_unpickled(tmp_path):
    np.save("a.npy", np.array([Tripwire()]))
    np.savez("b.npz", ids=np.array([Tripwire()]))
    (tmp_path / "c.npy").write_bytes(pickle.dumps(Tripwire()))
    for name in ("a.npy", "b.npz", "c.npy"):
        with pytest.raises(InputError, match="never loaded"):
            read_inputs([name], ["ids"])


def test_a_declared_size_is_checked_before_allocating(tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (10**6, 10**6)})
    (tmp_path / "huge.npy").write_bytes(header.getvalue())
    with pytest.raises(InputError, match="truncated"):
        read_inputs(["huge.npy"], ["ids"])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["named.npz", "unnamed.npz", "ids.npy", "set/input_1.pb"])
def test_damaged_files_raise_nothing_but_input_errors(tmp_path, name):
    whole = (tmp_path / name).read_bytes()

    @settings(max_examples=150, derandomize=True, deadline=None, database=None)
    @given(st.integers(0, len(whole) - 1), st.binary(min_size=1, max_size=2), st.booleans())
    def check(at, patch, cut):
        (tmp_path / name).write_bytes(whole[:at] + (b"" if cut else patch + whole[at + len(patch) :]))
        with contextlib.suppress(InputError):
            assert all(isinstance(array, np.ndarray) for array in read_inputs([name], NAMES).values())

    check()
