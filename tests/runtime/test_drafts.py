from sparsec.runtime.drafts import draft_beside


def test_a_draft_removes_those_of_killed_writers_and_no_others(tmp_path):
    for name in (".model.partial-0123456789ab", ".other.partial-ba9876543210/lib", ".model.partial-mine"):
        (tmp_path / name).mkdir(parents=True)
    with draft_beside(tmp_path / "model") as first, draft_beside(tmp_path / "model") as second:
        assert set(tmp_path.iterdir()) == {first, second, tmp_path / ".model.partial-mine"}
    assert [path.name for path in tmp_path.iterdir()] == [".model.partial-mine"]
