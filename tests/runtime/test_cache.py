import pytest

from sparsec.runtime import cache


@pytest.fixture
def fetch(tmp_path, monkeypatch):
    """Asks the cache as a new process would, and gives the contents with whether they had to be made."""
    monkeypatch.setenv("SPARSEC_CACHE_DIR", str(tmp_path))

    def fetch(*parts):
        made = []
        cache._contents.cache_clear()
        return cache.cached(parts, lambda: made.append(1) or "+".join(parts).encode()), bool(made)

    return fetch


def test_an_object_is_made_once_for_its_parts(fetch):
    assert [fetch("a", "bc"), fetch("a", "bc"), fetch("ab", "c")] == [
        (b"a+bc", True),
        (b"a+bc", False),
        (b"ab+c", True),
    ]


def test_a_damaged_entry_is_made_again(fetch, tmp_path):
    fetch("object")
    (entry,) = (tmp_path / "objects").iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert [fetch("object"), fetch("object")] == [(b"object", True), (b"object", False)]


@pytest.mark.parametrize("place", ["", "/dev/null/cache"])
def test_it_works_with_no_folder(fetch, monkeypatch, place):
    monkeypatch.setenv("SPARSEC_CACHE_DIR", place)
    assert [fetch("a"), fetch("a")] == [(b"a", True)] * 2


def test_a_full_cache_loses_entries(fetch, monkeypatch, tmp_path):
    for name in "abc":
        fetch(name)
    monkeypatch.setattr(cache, "_MOST_BYTES_ON_DISK", 40)
    cache._trim_once.cache_clear()
    fetch("d")
    assert len(list((tmp_path / "objects").iterdir())) == 2
