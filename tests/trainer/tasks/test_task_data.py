"""The examples and the loss of the four tasks that run padded."""

import json

import pytest
import torch
import transformers
from seqeval.metrics.sequence_labeling import get_entities

from shardrun.trainer.data.examples import IGNORED
from shardrun.trainer.resolving.spec import model_spec, with_labels
from shardrun.trainer.tasks import load_task
from shardrun.trainer.util.errors import UserError
from support.preparing import prepared, texts, trained_texts
from support.tiny import EOS, make_model, write_rows

CONTEXT = " ".join(["the cat and the dog"] * 12) + " are red " + " ".join(["in a house"] * 5)


def question(text, start=None, **more):
    answers = {"text": [text], "answer_start": [CONTEXT.find(text) if start is None else start]}
    return {"question": "what are they", "context": CONTEXT, "answers": answers, **more}


ROWS = {
    "seq2seq": [{"source": "the cat " * n, "target": "a dog " * (4 - n)} for n in (1, 2, 3)],
    "text-classification": [
        {"premise": "a " * n, "hypothesis": "the cat", "label": "ab"[n % 2]} for n in (1, 4, 9)
    ],
    "token-classification": [{"tokens": ["the", "zebra"] * n, "tags": ["O", "B-x"] * n} for n in (1, 2, 5)],
    "question-answering": [question("red"), {**question("cat", 4), "context": "the cat"}, question("")],
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {name: make_model(tmp_path_factory.mktemp(name), name) for name in ("bert", "t5")}


@pytest.fixture
def prepare(tmp_path, models):
    def run(task, train, eval=None, model=None, **keys):
        if eval:
            keys["data__eval"] = str(
                write_rows(tmp_path / "eval.jsonl", eval) if isinstance(eval, list) else eval
            )
        train = write_rows(tmp_path / "train.jsonl", train) if isinstance(train, list) else train
        return prepared(model or models["t5" if task == "seq2seq" else "bert"], train, task=task, **keys)

    return run


@pytest.mark.parametrize(
    ("name", "decoder"), [*((name, False) for name in ROWS), ("text-classification", True)]
)
def test_a_padded_batch_has_the_model_s_own_loss_of_each_example_alone(prepare, tiny_llama, name, decoder):
    encoder, data = prepare(name, ROWS[name], model=tiny_llama if decoder else None)
    spec = with_labels(encoder.job, model_spec(encoder.job), data.label_names)
    forward = load_task(encoder.job).forward(spec, torch.device("cuda"))  # It pads as for a GPU.
    model = getattr(transformers, spec.auto_class).from_config(spec.config).eval()
    examples = [data.train[index] for index in range(len(data.train))]
    expected = []
    for example, count in zip(examples, data.train.label_counts, strict=True):
        given = {
            key: torch.from_numpy(value)[None] for key, value in vars(example).items() if value is not None
        }
        if name == "question-answering":
            given["start_positions"], given["end_positions"] = given.pop("labels").T
        expected.append(model(**given).loss.item() * count)
    losses = forward.supervised_loss(model, forward.collate(examples)[0])
    assert losses.per_example.tolist() == pytest.approx(expected, rel=1e-4)
    assert losses.total.item() == pytest.approx(sum(expected), rel=1e-4)
    assert [forward.label_count(example) for example in examples] == data.train.label_counts.tolist()
    assert [forward.token_count(example) for example in examples] == data.train.lengths.tolist()
    (
        losses.total + forward.supervised_loss(model, forward.collate([forward.dummy_example()])[0]).total
    ).backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters() if weight.grad is not None)


def test_seq2seq_joins_sentences_keeps_references_and_ends_a_cut_target(prepare):
    rows = [{"source": ["One.", "Two."], "target": ["abcdefgh", "other"]}]
    encoder, data = prepare("seq2seq", rows, rows, data__prefix="sum: ", data__max_target_length=4)
    assert (texts(encoder, data.train), trained_texts(encoder, data.train)) == (
        [f"sum: One. Two.{EOS}"],
        [f"abc{EOS}"],
    )
    assert data.eval.details(0)["references"] == ["abcdefgh", "other"]
    assert "1 row cut" in data.notices[0]
    assert encoder.encode_input("One. Two.") == data.train[0].input_ids.tolist()


def test_translation_rows_need_only_a_direction(prepare):
    rows = [{"translation": {"de": "Katze", "en": "cat"}}]
    encoder, data = prepare("seq2seq", rows, data__columns={"source": "en", "target": "de"})
    assert trained_texts(encoder, data.train) == [f"Katze{EOS}"]
    with pytest.raises(UserError, match=r"'de', 'en' .* data.columns.source"):
        prepare("seq2seq", rows)


def test_seq2seq_refuses_a_decoder_alone(prepare, tiny_llama):
    with pytest.raises(UserError, match="task=causal-lm"):
        prepare("seq2seq", ROWS["seq2seq"], model=tiny_llama)


@pytest.mark.parametrize(
    ("written", "given", "names", "ids"),
    [
        (["spam", "ham ", "spam", "Spam"], [], ("ham", "spam"), [1, 0, 1, 1]),
        ([10, "2", 2.0, 0], [], ("0", "2", "10"), [2, 1, 1, 0]),
        ([True, False], [], ("false", "true"), [1, 0]),
        ([1, 0, "good"], ["good", "bad"], ("good", "bad"), [1, 0, 0]),
    ],
)
def test_labels_are_names_or_numbers(prepare, written, given, names, ids):
    _, data = prepare(
        "text-classification", [{"text": "a", "label": label} for label in written], data__labels=given
    )
    assert (data.label_names, [data.train[index].labels[0] for index in range(len(ids))]) == (names, ids)


def test_a_trained_classifier_keeps_the_order_of_its_classes(prepare, tmp_path):
    model = make_model(tmp_path / "model", "bert", weights=False, id2label={0: "b", 1: "c", 2: "a"})
    assert prepare("text-classification", ROWS["text-classification"], model=model)[1].label_names == (
        "b",
        "c",
        "a",
    )


@pytest.mark.parametrize(
    ("labels", "keys", "message"),
    [
        (["a", "c"], {"data__labels": ["a", "b"]}, "line 2: the label 'c' is not in data.labels"),
        ([1.5, "high"], {"data__problem": "regression"}, "line 2: .*'high' is not a number"),
        (["1,5", "2"], {}, "Set data.problem to regression or to multi-label"),
        (["1,500", "2"], {"data__problem": "regression"}, "line 1: .*decimals or thousands"),
        (["a", ["a", "b"]], {"data__problem": "single-label"}, "line 2: .*several labels"),
        (["a", "a"], {}, "nothing to learn"),
        (["a", "b"], {"data__max_length": 600}, "only 512 positions"),
    ],
)
def test_labels_that_cannot_be_trained_are_refused(prepare, labels, keys, message):
    with pytest.raises(UserError, match=message):
        prepare("text-classification", [{"text": "a", "label": label} for label in labels], **keys)


def test_iob1_becomes_iob2_and_only_a_word_s_first_token_is_labelled(prepare):
    tags = ["I-x", "I-x", "B-x", "O", "I-y", "I-x"]
    rows = [{"tokens": ["xy", "cat", "\u200b", "the", "dog", "z"], "tags": tags}]
    _, data = prepare("token-classification", rows, rows)
    labelled = [None if label == IGNORED else data.label_names[label] for label in data.train[0].labels]
    assert labelled == [None, "B-x", None, "I-x", "B-x", "O", "B-y", "B-x", None]
    assert get_entities(data.eval.details(0)["tags"]) == get_entities(tags)


@pytest.mark.parametrize("stride", [0, 3, 8])
@pytest.mark.parametrize("decoder", [False, True])
def test_each_word_of_a_long_sentence_is_labelled_in_one_window(prepare, tiny_llama, stride, decoder):
    words = ["the", "xyz", "cat", "q" * 25, "dog", "wv"] * 6
    rows = [{"tokens": words, "tags": [f"B-{word[0]}" for word in words]}]
    keys = {"data__max_length": 12, "data__stride": stride, "model": tiny_llama if decoder else None}
    encoder, data = prepare("token-classification", rows, rows, **keys)
    seen = []
    for index in range(len(data.eval)):
        example = data.eval[index]
        for token, label, word in zip(
            example.input_ids, example.labels, data.eval.details(index)["word_ids"], strict=True
        ):
            if word is not None:
                seen.append((word, data.label_names[label]))
                assert words[word].startswith(encoder.tokenizer.hf.decode([token]).strip())
    assert seen == list(enumerate(rows[0]["tags"]))
    assert data.eval.lengths.max() == 12 and data.train.label_counts.min() > 0


def test_a_tag_that_only_eval_has_is_kept_for_scoring(prepare):
    _, data = prepare(
        "token-classification", ROWS["token-classification"], [{"tokens": ["a", "b"], "tags": ["O", "B-new"]}]
    )
    assert (data.label_names, data.eval.details(0)["tags"]) == (("O", "B-x"), ["O", "B-new"])
    assert data.eval.label_counts.tolist() == [1]
    assert "'B-new'" in data.notices[0]


def spans(split):
    """For each window, the characters that its labels point at; None where it has no answer."""
    found = []
    for index in range(len(split)):
        details, (start, end) = split.details(index), split[index].labels
        offsets = details["offsets"]
        found.append(details["context"][offsets[start][0] : offsets[end][1]] if start > 0 else None)
    return found


def test_an_answer_beyond_the_first_window_is_trained(prepare):
    rows = [question("are red")]
    encoder, data = prepare("question-answering", rows, rows, data__max_length=24, data__stride=4)
    found = spans(data.eval)
    assert (found[0], set(found), data.train.lengths.max()) == (None, {None, "are red"}, 24)
    assert all(text.startswith("[CLS] what are they [SEP]") for text in texts(encoder, data.train))
    ends = {
        pair[1] for index in range(len(data.eval)) for pair in data.eval.details(index)["offsets"] if pair
    }
    assert len(ends) == len(CONTEXT.split())


def test_an_answer_that_falls_between_windows_gets_its_own(prepare):
    context = "a b c d e f g h i j k l"
    rows = [{"question": "what", "context": context, "answer": "e f g h"}]
    encoder, data = prepare("question-answering", rows, data__max_length=10, data__stride=0)
    examples = [data.train[index] for index in range(len(data.train))]
    answers = [encoder.tokenizer.hf.decode(e.input_ids[e.labels[0] : e.labels[1] + 1]) for e in examples]
    assert answers == ["[CLS]", "e f g h", "[CLS]"]


def test_wrong_offsets_are_repaired_or_reported(prepare):
    rows = [question("red", 3), question("purple", 3), question("red", is_impossible=True)]
    _, data = prepare("question-answering", rows, rows)
    assert (data.train.rows.tolist(), spans(data.eval)) == ([0, 2], ["red", None, None])
    assert [data.eval.details(index)["answers"] for index in range(3)] == [["red"], ["purple"], []]
    assert data.eval.label_counts.tolist() == [1, 0, 1]
    assert "not in the context" in data.notices[0] and "offset was wrong" in data.notices[1]


def test_banking77(prepare, test_data):
    _, data = prepare(
        "text-classification", test_data / "classification/banking77-train.csv", data__max_samples=200
    )
    assert len(data.label_names) == 77
    assert len({data.train[index].labels[0] for index in range(200)}) > 60


def test_wnut17(prepare, test_data):
    path = test_data / "tagging/wnut17-train.conll"
    _, data = prepare("token-classification", path)
    words = sum(bool(line.strip()) for line in path.read_text().split("\n"))
    assert (len(set(data.train.rows)), len(data.label_names), data.train.label_counts.sum()) == (
        3394,
        13,
        words,
    )


def test_scitldr(prepare, test_data):
    path = test_data / "seq2seq/scitldr-dev.jsonl"
    _, data = prepare("seq2seq", ROWS["seq2seq"], path)
    targets = [
        [text.strip() for text in json.loads(line)["target"]] for line in path.read_text().strip().split("\n")
    ]
    assert [
        [text.strip() for text in data.eval.details(i)["references"]] for i in range(len(data.eval))
    ] == targets


@pytest.mark.hub
def test_squad(prepare, test_data):
    model = "distilbert/distilbert-base-uncased"
    _, data = prepare(
        "question-answering", [question("red")], test_data / "qa/squad2-dev.json", model, data__max_length=384
    )
    answers = {row: data.eval.details(index)["answers"] for index, row in enumerate(data.eval.rows)}
    assert (len(answers), sum(not texts for texts in answers.values())) == (1629, 826)
    found = {row: span for row, span in zip(data.eval.rows, spans(data.eval), strict=True) if span}
    assert set(found) == {row for row, texts in answers.items() if texts}
    assert all(answers[row][0].strip() in span for row, span in found.items())
