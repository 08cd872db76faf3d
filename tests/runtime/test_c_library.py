"""The functions of sparsec.h, called through ctypes."""

import ctypes
import os
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_void_p
from dataclasses import replace

import numpy as np
import pytest

import sparsec
from sparsec import hardware
from sparsec.runtime import storage
from sparsec.runtime.manifest import FORMAT_VERSION
from tests.graphs import Graph
from tests.modules import assert_right, small_feed, small_module
from tests.runtime.damage import each_damage

BAD_INPUT = 1


class Port(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("dtype", c_char_p),
        ("element_bytes", c_size_t),
        ("rank", c_size_t),
        ("shape", POINTER(c_int64)),
        ("sparse", c_int),
    )


class Tensor(ctypes.Structure):
    _fields_ = (("dtype", c_char_p), ("rank", c_size_t), ("shape", POINTER(c_int64)), ("data", c_void_p))


@pytest.fixture(scope="module")
def c(tmp_path_factory):
    folder = tmp_path_factory.mktemp("c") / "model.sparsec"
    small_module().save(folder, standalone=True)
    library = ctypes.CDLL(str(folder / "lib/libsparsec.so"))
    library.sparsec_load.restype = POINTER(ctypes.c_byte)
    library.sparsec_last_error.restype = c_char_p
    library.sparsec_get_input.restype = library.sparsec_get_output.restype = POINTER(Port)
    return library


def tensor(array, **changes):
    shape = (c_int64 * array.ndim)(*changes.pop("shape", array.shape))
    fields = {"dtype": array.dtype.name.encode(), "rank": array.ndim, "shape": shape, "data": array.ctypes.data}
    return Tensor(**fields | changes)


def run(c, model, inputs, count):
    """The float32 outputs, or the error."""
    outputs = (Tensor * count)()
    if status := c.sparsec_run(model, (Tensor * len(inputs))(*inputs), len(inputs), outputs, count):
        assert status == BAD_INPUT
        assert not any(output.data or output.shape for output in outputs)
        return c.sparsec_last_error().decode()
    views = [(ctypes.cast(output.data, POINTER(ctypes.c_float)), output.shape[: output.rank]) for output in outputs]
    arrays = [np.ctypeslib.as_array(*view).copy() for view in views]
    c.sparsec_free_outputs(outputs, count)
    return arrays


def test_ports_keep_any_name(c, tmp_path):
    name = 'a "b"\\\t/é€😀 },]'
    g = Graph()
    model = g.model((g.op("Not", g.input(name, [3, 'the "n", [m]', None], "bool")), "bool"))
    sparsec.compile(model, verify=False).save(tmp_path)
    loaded = c.sparsec_load(bytes(tmp_path), 1)
    assert (c.sparsec_input_count(loaded), c.sparsec_output_count(loaded)) == (1, 1)
    port = c.sparsec_get_input(loaded, 0).contents
    assert (port.name.decode(), port.dtype, port.element_bytes, port.sparse) == (name, b"bool", 1, 0)
    assert port.shape[: port.rank] == [3, -1, -1]
    assert not c.sparsec_get_input(loaded, 1)
    assert not c.sparsec_get_output(loaded, 1)
    c.sparsec_free(loaded)


def test_bad_calls_say_why_and_leave_the_model_usable(c, folder):
    model, feed = c.sparsec_load(bytes(folder), 0), small_feed(5)
    x, ids, far = feed["x"], feed["ids"], np.full(5, 999)
    for inputs, count, words in [
        ([tensor(x)], 2, "has 2 inputs"),
        ([tensor(x), tensor(ids)], 1, "2 outputs"),
        ([tensor(x), tensor(x)], 2, "'ids' has type float32"),
        ([tensor(x, dtype=None), tensor(ids)], 2, "'x' has type NULL"),
        ([tensor(x[0]), tensor(ids)], 2, "'x' has rank 1"),
        ([tensor(x, shape=(-5, 48)), tensor(ids)], 2, "negative"),
        ([tensor(x, shape=(5, 47)), tensor(ids)], 2, "'x' has size 47"),
        ([tensor(x, data=None), tensor(ids)], 2, "no data"),
        ([tensor(x, data=x.ctypes.data + 1), tensor(ids)], 2, "aligned"),
        ([tensor(x), tensor(far)], 2, "999"),
    ]:
        assert words in run(c, model, inputs, count)
    assert "NULL" in run(c, None, [], 0)
    assert_right(run(c, model, [tensor(x), tensor(ids)], 2), feed)
    c.sparsec_free(model)


def test_a_sparse_input_is_checked_and_multiplied(c, tmp_path):
    g = Graph()
    weight = g.random(6, 20)
    model = g.model(g.op("MatMul", g.input("x", ["rows", 6]), weight))
    sparsec.compile(model, sparse_inputs=["x"], verify=False).save(tmp_path)
    loaded = c.sparsec_load(bytes(tmp_path), 1)
    assert c.sparsec_get_input(loaded, 0).contents.sparse

    def multiply(starts, columns):
        arrays = np.int32(starts), np.int32(columns), np.float32([1, 2, 3])
        csr = (c_void_p * 3)(*(array.ctypes.data for array in arrays))
        return run(c, loaded, [tensor(np.empty((3, 6), np.float32), data=ctypes.addressof(csr))], 1)

    right = [4 * weight[5] + 2 * weight[0], 0 * weight[0], 0 * weight[0]]
    np.testing.assert_allclose(multiply([0, 3, 3, 3], [5, 0, 5])[0], right, atol=1e-5)
    assert "index 6 is out of range" in multiply([0, 1, 1, 3], [0, 6, 1])
    assert "fall" in multiply([0, 2, 1, 3], [0, 1, 2])
    c.sparsec_free(loaded)


def test_every_damage_is_an_error(c, folder):
    for name in each_damage(folder):
        assert not c.sparsec_load(bytes(folder), 1)
        assert name.encode() in c.sparsec_last_error()


def test_a_manifest_cut_anywhere_is_an_error(c, folder):
    path = folder / "manifest.json"
    for length in reversed(range(path.stat().st_size)):
        os.truncate(path, length)
        assert not c.sparsec_load(bytes(folder), 1)


def test_other_failures_to_load(c, folder):
    assert not c.sparsec_load(None, 1)
    assert not c.sparsec_load(bytes(folder), -1)
    assert not c.sparsec_load(bytes(folder / "absent"), 1)
    assert b"not a compiled module" in c.sparsec_last_error()
    manifest = folder / "manifest.json"
    manifest.write_text(manifest.read_text().replace(f'"format_version": {FORMAT_VERSION}', '"format_version": 99'))
    assert not c.sparsec_load(bytes(folder), 1)
    assert b"format version 99" in c.sparsec_last_error()


def test_hashes_agree_with_hashlib_at_every_padding_edge(c, folder):
    stored = storage.read(folder)
    sizes = (1, 55, 56, 63, 64, 65, 119, 120, (256 << 10) - 1, 256 << 10, (512 << 10) + 1)
    files = {f"module-{size:016x}.so": np.random.default_rng(size).bytes(size) for size in sizes}
    digests = {name: storage.digest_of(contents) for name, contents in files.items()}
    manifest = replace(stored.manifest, files={**stored.manifest.files, **digests})
    storage.write(storage.Stored(manifest, {**stored.contents, **files}), folder, {})
    model = c.sparsec_load(bytes(folder), 1)
    assert model, c.sparsec_last_error()
    c.sparsec_free(model)


@pytest.mark.parametrize("cpu", hardware.CPUS.values(), ids=list(hardware.CPUS))
def test_c_and_python_see_the_same_processor(c, folder, cpu):
    stored = storage.read(folder)
    variant = replace(stored.manifest.variants[0], triple=cpu.triple, features=cpu.features)
    storage.write(replace(stored, manifest=replace(stored.manifest, variants=(variant,))), folder, {})
    model = c.sparsec_load(bytes(folder), 1)
    if cpu.triple == hardware.host_triple() and hardware.host_features().issuperset(cpu.features):
        assert model
    else:
        with pytest.raises(sparsec.ModuleError) as refusal:
            sparsec.load(folder)
        assert not model
        assert c.sparsec_last_error().decode().partition(", and ")[2] == str(refusal.value).partition(", and ")[2]
    c.sparsec_free(model)
