"""Rows that a correction changes are counted, so that a resume can name the correction."""

from dataclasses import replace

from shardrun.trainer.data.causal.encoder import CausalEncoder
from shardrun.trainer.data.corrections import CORRECTIONS
from shardrun.trainer.data.prepare.splits import prepare_data
from shardrun.trainer.data.readers.rows import SetAside
from shardrun.trainer.data.row_encoder import ENCODER_VERSION
from support.preparing import prepared
from support.tiny import write_rows


class MarkingEncoder(CausalEncoder):
    """Takes a document's words for the names of corrections."""

    def settings(self):
        return {**super().settings(), "marking": True}

    def encode(self, record, label_ids, scored):
        names = record.text.split()
        if "aside" in names:
            raise SetAside("it says so", names[1:])
        return replace(super().encode(record, label_ids, scored), corrections=names)


def test_training_rows_are_counted_once_and_the_counts_survive_the_cache(tmp_path, tiny_llama):
    train = write_rows(tmp_path / "a.jsonl", ["one one", "one two", "aside two"])
    held_out = write_rows(tmp_path / "b.jsonl", ["one three"])
    plain, data = prepared(tiny_llama, train, data__eval=str(held_out))
    assert data.corrections == {}
    encoder = MarkingEncoder(plain.job, plain.tokenizer, plain.config)
    assert prepare_data(plain.job, encoder).corrections == {"one": 2, "two": 2, "three": 0}
    encoder.encode = None
    assert prepare_data(plain.job, encoder).corrections == {"one": 2, "two": 2, "three": 0}


def test_each_correction_has_a_sentence_and_a_version_that_exists():
    for correction in CORRECTIONS.values():
        assert 2 < correction.version <= ENCODER_VERSION
        assert correction.description.endswith(".")
