"""The language tags of mBART, mBART-50, NLLB and M2M100, in the examples, in generation and in the export."""

import io
import json

import pytest
import sentencepiece
import transformers

from shardrun.trainer.util.errors import UserError
from support.combinations import slow
from support.preparing import prepared
from support.runs import launch, tiny_job
from support.tiny import write_rows

LETTERS = ["▁", *"abcdefghijklmnopqrstuvwxyz"]
SPECIAL = ["<s>", "<pad>", "</s>", "<unk>"]
ROWS = [{"translation": {"en": "good day", "de": "guten tag"}}] * 5
COLUMNS = {"task": "seq2seq", "data__columns": {"source": "en", "target": "de"}}


def m2m100_tokenizer(folder, lists_tags):
    """Unlike the others, this one is written in Python, and reads SentencePiece's own file."""
    pieces = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LETTERS[1:]), model_writer=pieces, model_type="char", minloglevel=2
    )
    folder.mkdir()
    (folder / "sentencepiece.bpe.model").write_bytes(pieces.getvalue())
    (folder / "vocab.json").write_text(json.dumps({token: at for at, token in enumerate(SPECIAL + LETTERS)}))
    files = str(folder / "vocab.json"), str(folder / "sentencepiece.bpe.model")
    tags = list(transformers.M2M100Tokenizer(*files).lang_token_to_id)
    return transformers.M2M100Tokenizer(*files, additional_special_tokens=tags * lists_tags)


def multilingual(folder, family):
    if family == "nllb":
        vocabulary = {token: index for index, token in enumerate(SPECIAL + LETTERS)}
        tokenizer = transformers.NllbTokenizer(vocab=vocabulary, merges=[])
    elif family.startswith("m2m100"):
        tokenizer = m2m100_tokenizer(folder, lists_tags=family == "m2m100")
    else:
        kind = {"mbart": transformers.MBartTokenizer, "mbart-50": transformers.MBart50Tokenizer}[family]
        tokenizer = kind(vocab=[(token, 0.0) for token in SPECIAL + LETTERS])
    sizes = {f"{side}_{key}": 2 for side in ("encoder", "decoder") for key in ("layers", "attention_heads")}
    sizes |= {"d_model": 32, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "dropout": 0.0, "init_std": 0.1}
    model_type = "mbart" if family.startswith("mbart") else "m2m_100"
    config = transformers.AutoConfig.for_model(
        model_type, vocab_size=len(tokenizer), decoder_start_token_id=2, **sizes
    )
    transformers.set_seed(0)
    transformers.AutoModelForSeq2SeqLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def rows(tmp_path):
    return write_rows(tmp_path / "rows.jsonl", ROWS)


@pytest.mark.parametrize(
    ("family", "keys", "at", "codes"),
    [
        ("mbart", {}, -1, ["en_XX", "de_DE"]),
        slow("mbart-50", {}, 0, ["en_XX", "de_DE"]),
        slow("m2m100", {}, 0, ["__en__", "__de__"]),
        (
            "nllb",
            {"data__source_language": "eng_Latn", "data__target_language": "deu_Latn"},
            0,
            ["eng_Latn", "deu_Latn"],
        ),
    ],
)
def test_each_side_has_its_tag_and_the_export_writes_the_targets(tmp_path, rows, family, keys, at, codes):
    model, keys = multilingual(tmp_path / "model", family), COLUMNS | keys
    encoder, data = prepared(model, rows, **keys)
    tags = encoder.tokenizer.hf.convert_tokens_to_ids(codes)
    assert [data.train[0].input_ids[at], data.train[0].labels[at]] == tags

    keys |= {"lora": False, "data__eval": str(rows), "train__max_steps": 40, "eval__every": 40}
    run = launch(tiny_job(model, rows, tmp_path / "run", **keys))
    assert (
        json.loads((run.path / "eval_predictions.jsonl").read_text().splitlines()[0])["prediction"]
        == "guten tag"
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.final)
    exported = transformers.AutoModelForSeq2SeqLM.from_pretrained(run.final)
    written = exported.generate(**tokenizer("good day", return_tensors="pt"), max_new_tokens=16)[0].tolist()
    assert tags[1] in written[:2]
    assert tokenizer.decode(written, skip_special_tokens=True) == "guten tag"
    assert (tokenizer.src_lang, tokenizer.tgt_lang) == tuple(code.strip("_") for code in codes)


def test_the_languages_pick_the_columns(tmp_path, rows):
    keys = {"task": "seq2seq", "data__source_language": "de", "data__target_language": "en_XX"}
    encoder, data = prepared(multilingual(tmp_path / "model", "mbart-50"), rows, **keys)
    assert encoder.decode(data.train[0].labels) == "en_XX good day</s>"


def test_languages_that_cannot_be_told_or_that_the_model_lacks(tmp_path, rows):
    model = multilingual(tmp_path / "model", "nllb")
    assert "the target as eng_Latn" in " ".join(prepared(model, rows, **COLUMNS)[1].notices)
    with pytest.raises(UserError, match=r"no language 'de'.*'deu_Latn'"):
        prepared(model, rows, **COLUMNS, data__target_language="de")


def test_a_tokenizer_that_has_lost_its_tags_is_refused(tmp_path, rows):
    with pytest.raises(UserError, match="does not list its language tags"):
        prepared(multilingual(tmp_path / "model", "m2m100 without tags"), rows, **COLUMNS)
