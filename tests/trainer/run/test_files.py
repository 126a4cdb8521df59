import pytest

from shardrun.trainer.run.files import discard_abandoned_drafts, draft_path, replacing, write_text


def test_a_file_stays_as_it_was_if_its_writer_fails(tmp_path):
    path = tmp_path / "status.json"
    write_text(path, "old")
    with pytest.raises(KeyboardInterrupt), replacing(path) as draft:
        draft.write_text("half")
        assert path.read_text() == "old"
        raise KeyboardInterrupt
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_a_folder_is_replaced_whole(tmp_path):
    path = tmp_path / "final"
    write_text(path / "old.txt", "old")
    with replacing(path) as draft:
        write_text(draft / "new.txt", "new")
        assert (path / "old.txt").exists()
    assert sorted(tmp_path.rglob("*")) == [path, path / "new.txt"]


def test_a_killed_writers_draft_is_removed_and_no_other(tmp_path):
    path, neighbour = tmp_path / "model[1]", draft_path(tmp_path / "model1")
    for folder in (draft_path(path), neighbour):
        write_text(folder / "weights", "half")
    discard_abandoned_drafts(path)
    assert list(tmp_path.iterdir()) == [neighbour]
