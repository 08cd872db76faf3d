"""A module's folder is checked when it is read, and is whole whatever happens while it is written."""

import json
import signal
import threading
from dataclasses import replace

import pytest

import sparsec
from sparsec.runtime import storage
from sparsec.runtime.manifest import FORMAT_VERSION
from tests.modules import assert_right, run_python, small_feed, small_module
from tests.runtime.damage import each_damage


def contents_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_every_damage_is_found_before_the_library_is_opened(folder, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("ctypes.CDLL", pytest.fail)
        for name in each_damage(folder):
            with pytest.raises(sparsec.ModuleError, match=name):
                sparsec.load(folder)
    assert_right(sparsec.load(folder).run(None, small_feed()), small_feed())


def test_a_newer_format_asks_for_an_upgrade(folder):
    (folder / "manifest.json").write_text(json.dumps({"format_version": FORMAT_VERSION + 1}))
    with pytest.raises(sparsec.ModuleError, match=f"format version {FORMAT_VERSION + 1}.*upgrade"):
        sparsec.load(folder)


@pytest.mark.parametrize("text", ["[]", "null", '{"format_version": "1"}', '{"format_version": 1}', "[" * 100_000])
def test_other_json_is_not_a_manifest(folder, text):
    (folder / "manifest.json").write_text(text)
    with pytest.raises(sparsec.ModuleError, match="cannot be read"):
        sparsec.load(folder)


def test_paths_that_are_not_modules(folder):
    for path, words in [(folder / "absent", "does not exist"), (folder / "weights.bin", "is a file")]:
        with pytest.raises(sparsec.ModuleError, match=words):
            sparsec.load(path)
    for path in (None, "", 3, "a\0b"):
        with pytest.raises(sparsec.OptionError):
            sparsec.load(path)
    assert sparsec.load(folder / "manifest.json").layers


@pytest.mark.parametrize("name", ["notes.txt", "manifest.json", "weights.bin", "lib/code.py"])
def test_a_folder_that_is_not_a_module_is_left_alone(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("{}")
    for destination in (tmp_path, tmp_path / name):
        with pytest.raises(sparsec.ModuleError, match="choose another path"):
            small_module().save(destination)
    assert (tmp_path / name).read_text() == "{}"


def test_a_file_put_into_a_module_is_left_alone(folder):
    (folder / "results.npz").touch()
    with pytest.raises(sparsec.ModuleError, match=r"results\.npz"):
        small_module(1).save(folder)


def test_saving_mends_a_damaged_module_and_follows_a_link(folder):
    (folder / "manifest.json").unlink()
    link = folder.with_name("link")
    link.symlink_to(folder)
    small_module(1).save(link)
    assert link.is_symlink()
    assert_right(sparsec.load(folder).run(None, small_feed()), small_feed(), seed=1)
    assert small_module(1).nbytes == sum(map(len, contents_of(folder).values()))


def test_replacing_a_loaded_module_does_not_harm_it(folder):
    old = sparsec.load(folder)
    small_module(1, "x86-64-v2" if old.arch.startswith("x86") else None).save(folder)
    assert_right(sparsec.load(folder).run(None, small_feed()), small_feed(), seed=1)
    assert_right(old.run(None, small_feed()), small_feed())
    assert_right(old.with_threads(1).run(None, small_feed()), small_feed())


def test_loading_while_others_save_always_gives_a_whole_module(folder):
    def save_often(module):
        for _ in range(20):
            module.save(folder)

    writers = [threading.Thread(target=save_often, args=[small_module(seed)]) for seed in (0, 1)]
    answers = {small_module(seed).run(None, small_feed())[0].tobytes() for seed in (0, 1)}
    for writer in writers:
        writer.start()
    try:
        while any(writer.is_alive() for writer in writers):
            assert sparsec.load(folder).run(None, small_feed())[0].tobytes() in answers
    finally:
        for writer in writers:
            writer.join()
    assert list(folder.parent.iterdir()) == [folder]


def test_a_save_that_is_killed_leaves_the_previous_module(folder, tmp_path):
    small_module(1).save(tmp_path / "new")
    before = contents_of(folder)
    script = """
        import os, sys, sparsec
        os.fsync = lambda file: os.kill(os.getpid(), 9)
        sparsec.load(sys.argv[1]).save(sys.argv[2])
    """
    run_python(script, tmp_path / "new", folder, status=-signal.SIGKILL)
    assert contents_of(folder) == before
    assert len(list(tmp_path.iterdir())) == 3
    small_module(1).save(folder)
    assert len(list(tmp_path.iterdir())) == 2


def test_a_disk_with_no_room_leaves_the_previous_module(folder, tmp_path):
    before = contents_of(folder)
    script = """
        import resource, sys, sparsec
        module = sparsec.load(sys.argv[1])
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        try:
            module.save(sys.argv[1])
        except sparsec.ModuleError as error:
            print(error)
    """
    assert run_python(script, folder).startswith(f"cannot write {folder}: ")
    assert contents_of(folder) == before
    assert list(tmp_path.iterdir()) == [folder]


def test_a_file_system_that_cannot_exchange_folders(folder, monkeypatch):
    monkeypatch.setattr(storage, "_RENAME_EXCHANGE", 1 << 20)  # a flag that the kernel refuses
    small_module(1).save(folder)
    assert_right(sparsec.load(folder).run(None, small_feed()), small_feed(), seed=1)
    assert list(folder.parent.iterdir()) == [folder]


def test_a_library_that_needs_a_newer_linux_says_so(folder):
    stored = storage.read(folder)
    variant = stored.manifest.variants[0]
    library = bytes(stored.contents[variant.library]).replace(b"GLIBC_2.", b"GLIBC_9.")
    digest = storage.digest_of(library)
    name = storage.library_name(digest)
    manifest = replace(stored.manifest, variants=(replace(variant, library=name),))
    with pytest.raises(sparsec.ModuleError, match="newer Linux"):
        sparsec.Module(storage.Stored(manifest, {**stored.contents, name: library})).run(None, small_feed())


def test_the_compiler_s_versions_do_not_matter_to_loading(folder):
    stored = storage.read(folder)
    manifest = replace(stored.manifest, versions={"sparsec": "9.0", "tvm": "0.1"})
    storage.write(replace(stored, manifest=manifest), folder, {})
    assert_right(sparsec.load(folder).run(None, small_feed()), small_feed())
