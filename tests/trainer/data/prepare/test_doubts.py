"""A run that has begun goes on with rows that a new run is refused, and only that run does."""

import pytest

from shardrun.trainer.data import row_sizes
from shardrun.trainer.data.preferences import encoders
from shardrun.trainer.data.prepare.splits import prepare_split
from shardrun.trainer.run.folder import RunFolder
from shardrun.trainer.util.errors import UserError
from support.preparing import prepared
from support.tiny import write_rows

CLASSES = {"task": "text-classification", "data__problem": "multi-label"}
REFUSED = {
    "not read": ([{"prompt": "a", "responses": ["red", "blue"], "votes": [1, 5]}], {"objective": "dpo"}),
    "several numbers": ([{"text": "a", "label": [0.1, 0.7]}, {"text": "b", "label": [0.2, 0.7]}], CLASSES),
    "3 replies": ([{"prompt": "a", "responses": ["red", "blue", "cat"]}], {"objective": "dpo"}),
    "characters": ([{"text": "cat " * 2000, "label": ["x", "y"]}], CLASSES),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_only_a_stored_runs_own_rows_are_spared(tiny_llama, tmp_path, monkeypatch, cause):
    monkeypatch.setattr(encoders, "MOST_REPLIES", 2)
    monkeypatch.setattr(row_sizes, "MOST_CHARACTERS", 5000)
    rows, keys = REFUSED[cause]
    file, keys = write_rows(tmp_path / "rows.jsonl", rows), keys | {"data__max_length": 64}
    run = RunFolder(tmp_path / "stored")
    encoder, data = prepared(tiny_llama, file, begun=True, output=str(run.path), **keys)
    assert any("goes on as it began" in notice and cause in notice for notice in data.notices)

    run.write_job(job := encoder.job)
    assert len(prepare_split(job, encoder, job.data.train, data.label_names)) == len(data.train)
    with pytest.raises(UserError, match=cause):
        prepare_split(job, encoder, [str(write_rows(tmp_path / "other.jsonl", rows * 2))], data.label_names)
    with pytest.raises(UserError, match=cause):  # The cache has the examples by now.
        prepared(tiny_llama, file, output=str(tmp_path / "new"), **keys)
