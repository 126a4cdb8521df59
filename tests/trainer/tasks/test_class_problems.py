"""Several labels, regression and class weights: from the rows to the loss, the scores and the export."""

import json
import random

import numpy as np
import pytest
import torch
import transformers
from scipy.stats import pearsonr, spearmanr
from sklearn.metrics import confusion_matrix, f1_score, mean_squared_error, precision_recall_fscore_support
from sklearn.preprocessing import MultiLabelBinarizer
from sklearn.utils.class_weight import compute_class_weight
from typer.testing import CliRunner

from shardrun import launcher
from shardrun.launcher.cli import app
from shardrun.trainer.reporting.summary import summarize
from shardrun.trainer.util.errors import UserError
from support.combinations import slow
from support.preparing import advice, prepared
from support.runs import curve, launch, tiny_job
from support.tiny import WORDS, make_model, write_rows

ANIMALS = ["bird", "cat", "dog"]
TASK = {"task": "text-classification"}


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("bert"), "bert", initializer_range=0.1)


def read(bert, tmp_path, labels, **keys):
    """The problem that is found, and each row's label as `shardrun data` shows it."""
    rows = [{"text": "a", **(label if isinstance(label, dict) else {"label": label})} for label in labels]
    encoder, data = prepared(bert, write_rows(tmp_path / "rows.jsonl", rows), **TASK, **keys)
    shown = [encoder.pieces(data.train[at], data.label_names)[-1].text for at in range(len(data.train))]
    return encoder.job.data.problem, shown


@pytest.mark.parametrize(
    ("labels", "keys", "problem", "shown"),
    [
        (["4.75", "2.4", "0.0"], {}, "regression", ["4.75", "2.4", "0.0"]),
        ([-100.0, 1e-3], {}, "regression", ["-100.0", "0.001"]),
        (["2,5", "3"], {"data__problem": "regression"}, "regression", ["2.5", "3.0"]),
        (["0.5", "1.5"], {"data__labels": ["0.5", "1.5"]}, "single-label", ["0.5", "1.5"]),
        ([1.0, 2.0], {}, "single-label", ["1", "2"]),
        (["b,a", "b", "a", "a, b"], {}, "multi-label", ["a, b", "b", "a", "a, b"]),
        (["a|b, c", "b, c", "a", ""], {}, "multi-label", ["a, b, c", "b, c", "a", "(none)"]),
        ([["a", "b"], ["b"], []], {}, "multi-label", ["a, b", "b", "(none)"]),
        (["['a', 'b']", "['b']"], {}, "multi-label", ["a, b", "b"]),
        (["0,2", "1"], {"data__labels": ANIMALS}, "multi-label", ["bird, dog", "cat"]),
        ([[1, 0, 1], [0.0, 1.0, 0.0]], {"data__labels": ANIMALS}, "multi-label", ["bird, dog", "cat"]),
        (
            [{"cat": 1, "dog": "TRUE"}, {"cat": 0, "dog": 1}],
            {"data__columns": {"label": ["cat", "dog"]}},
            "multi-label",
            ["cat, dog", "dog"],
        ),
        (["0", "0 2", "1  2"], {}, "multi-label", ["0", "0, 2", "1, 2"]),
        (["cat dog", "bird"], {"data__labels": ANIMALS}, "multi-label", ["cat, dog", "bird"]),
        (["a b", "a", "b"], {"data__problem": "multi-label"}, "multi-label", ["a, b", "a", "b"]),
        (
            ["very good", "good", "very bad", "bad"],
            {},
            "single-label",
            ["very good", "good", "very bad", "bad"],
        ),
        ([["a", "b"], {}, ["b"]], {}, "multi-label", ["a, b", "b"]),
        ([["250.1", "401.9"], ["250.1"]], {}, "multi-label", ["250.1, 401.9", "250.1"]),
        (["Food, Drink", "Food, Shops", "Cars"], {}, "single-label", ["Food, Drink", "Food, Shops", "Cars"]),
    ],
)
def test_the_problem_is_told_from_the_labels(bert, tmp_path, labels, keys, problem, shown):
    assert read(bert, tmp_path, labels, **keys) == (problem, shown)


def test_one_cell_without_a_number_does_not_make_classes_of_fractions(bert, tmp_path):
    with pytest.raises(UserError, match="line 5: the label 'n/a' is not a number"):
        read(bert, tmp_path, [0.5, 1.25, 2.75, 3, "n/a"])


def test_names_with_spaces_between_them_need_the_key(bert, tmp_path):
    with pytest.raises(UserError, match="'a b' may be one class, or several"):
        read(bert, tmp_path, ["a b", "a", "b"])
    assert read(bert, tmp_path, ["a b", "a", "b"], data__problem="single-label")[1] == ["a b", "a", "b"]


@pytest.mark.parametrize("labels", [[[0.2, 0.7], [0.5, 0.1]], ["0.2, 0.7", "0.5, 0.1"], [[3, 3], [4, 5]]])
@pytest.mark.parametrize("problem", ["auto", "multi-label", "regression"])
def test_several_numbers_are_not_taken_for_classes(bert, tmp_path, labels, problem):
    with pytest.raises(UserError, match="several numbers in 'label', and regression learns one"):
        read(bert, tmp_path, labels, data__problem=problem)


def test_several_columns_of_numbers_are_trained_one_at_a_time(bert, tmp_path):
    rows = [{"warmth": 1.0, "clarity": 4.0}, {"warmth": 1.5, "clarity": 3.75}]
    with pytest.raises(UserError, match="several numbers") as caught:
        read(bert, tmp_path, rows, data__columns={"label": ["warmth", "clarity"]})
    columns = {"label": advice(caught.value, "data.columns.label")}
    assert read(bert, tmp_path, rows, data__columns=columns) == ("regression", ["1.0", "1.5"])


def test_minus_one_beside_numbered_classes_is_pointed_out_and_can_be_set_aside(bert, tmp_path):
    file = write_rows(tmp_path / "rows.jsonl", [{"text": "a", "label": label} for label in (0, 1, 2, -1)])
    assert "set data.labels=[0,1,2]" in " ".join(prepared(bert, file, **TASK)[1].notices)
    _, data = prepared(bert, file, **TASK, data__labels=[0, 1, 2])
    assert [data.train[at].labels[0] for at in range(len(data.train))] == [0, 1, 2]
    assert "1 row set aside, as the label is -1" in " ".join(data.notices)


def rows_of(problem, count):
    draw = random.Random(count)
    for _ in range(count):
        present = draw.sample(ANIMALS, draw.choice([0, 1, 1, 2]))
        if problem == "single-label":
            present = draw.choices(ANIMALS, [1, 2, 6])
        label = {"single-label": "".join(present), "multi-label": present, "regression": len(present) + 0.25}
        yield {
            "text": " ".join(present + draw.choices(WORDS[:9], k=draw.randint(1, 6))),
            "label": label[problem],
        }


def job_for(bert, folder, problem, name="run", **keys):
    train, held = (write_rows(folder / f"{n}.jsonl", rows_of(problem, n)) for n in (40, 19))
    return tiny_job(bert, train, folder / name, **TASK, data__eval=str(held), **keys)


def plain_loss(problem, logits, labels, weights):
    """torch's own losses, with weights as their arguments take them."""
    if problem == "regression":
        return torch.nn.functional.mse_loss(logits[:, 0], torch.tensor(labels))
    if problem == "single-label":
        return torch.nn.functional.cross_entropy(
            logits, torch.tensor(list(map(ANIMALS.index, labels))), weights
        )
    on = torch.tensor(MultiLabelBinarizer(classes=ANIMALS).fit_transform(labels)).float()
    total = torch.nn.functional.binary_cross_entropy_with_logits(
        logits, on, pos_weight=weights, reduction="sum"
    )
    return total / (on.numel() if weights is None else (on * weights + 1 - on).sum())


@pytest.mark.parametrize(
    ("problem", "class_weights", "backend"),
    [
        ("regression", None, "fsdp"),
        ("multi-label", None, "zero3"),
        ("multi-label", {"cat": 4}, "ddp"),
        ("single-label", "balanced", "fsdp"),
    ],
)
def test_the_loss_and_gradient_are_plain_pytorchs(bert, tmp_path, problem, class_weights, backend):
    keys = {"train__learning_rate": 0, "train__max_steps": 1, "train__global_batch_size": 40}
    keys |= {"train__class_weights": class_weights, "execution__micro_batch_tokens": 64}
    run = launch(job_for(bert, tmp_path, problem, **keys), backend, 2)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(run.final)
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.final)

    def loss_of(count, weights):
        texts, labels = zip(*(row.values() for row in rows_of(problem, count)), strict=True)
        logits = model(**tokenizer(list(texts), padding=True, return_tensors="pt")).logits
        return plain_loss(problem, logits, list(labels), weights)

    weights = None
    if class_weights == "balanced":
        labels = [row["label"] for row in rows_of(problem, 40)]
        weights = torch.tensor(compute_class_weight("balanced", classes=np.array(ANIMALS), y=labels)).float()
    elif class_weights:
        weights = torch.tensor([1.0, 4.0, 1.0])
    (loss := loss_of(40, weights)).backward()
    norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters() if p.grad is not None])
    assert (*curve(run), *curve(run, "grad_norm")) == pytest.approx((loss.item(), norm.item()), rel=1e-4)
    assert run.events("eval")[-1]["loss"] == pytest.approx(loss_of(19, None).item(), rel=1e-4)


def sides(run):
    lines = [json.loads(line) for line in (run.path / "eval_predictions.jsonl").read_text().splitlines()]
    return [line["reference"] for line in lines], [line["prediction"] for line in lines]


def command(*words):
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.mark.parametrize("problem", ["multi-label", slow("regression")])
def test_it_learns_and_its_scores_are_scikit_learns_and_scipys(bert, tmp_path, problem):
    best = {"multi-label": "micro_f1", "regression": "mse"}[problem]
    keys = {
        "train__epochs": 8,
        "train__learning_rate": 3e-3,
        "eval__best": best,
        "lora": problem == "regression",
    }
    job = job_for(bert, tmp_path, problem, **keys)
    launch(job, stop_at=3)
    run = launch(job)
    scores, (gold, predicted) = json.loads((run.path / "eval_results.json").read_text()), sides(run)
    if problem == "regression":
        expected = {"pearson": pearsonr(gold, predicted)[0], "spearman": spearmanr(gold, predicted)[0]}
        expected["mse"] = mean_squared_error(gold, predicted)
        assert (
            scores["mse"] == min(event["mse"] for event in run.events("eval")) < run.events("eval")[0]["mse"]
        )
    else:
        on = [MultiLabelBinarizer(classes=ANIMALS).fit_transform(side) for side in (gold, predicted)]
        expected = {f"{mean}_f1": f1_score(*on, average=mean) for mean in ("micro", "macro")}
        assert scores["micro_f1"] > 0.6
    assert {name: scores[name] for name in expected} == pytest.approx(expected)
    assert json.loads(command("eval", run.path, "--json")) == pytest.approx(scores, rel=1e-4)
    answer = command("predict", run.path, next(rows_of(problem, 19))["text"]).strip()
    if problem == "regression":
        assert float(answer) == pytest.approx(predicted[0], rel=1e-4)
    else:
        assert answer == (", ".join(predicted[0]) or "(none)")


def test_the_report_has_each_classs_scores_and_the_confusion_matrix(bert, tmp_path):
    run = launch(job_for(bert, tmp_path, "single-label", train__max_steps=6, train__learning_rate=3e-3))
    (summary,), (gold, predicted) = summarize([run]), sides(run)
    expected = precision_recall_fscore_support(gold, predicted, labels=ANIMALS, zero_division=0)
    found = [
        [summary.classes.scores[name][key] for name in ANIMALS]
        for key in ("precision", "recall", "f1", "support")
    ]
    assert np.allclose(found, expected)
    matrix = [[summary.classes.confusions[row, column] for column in ANIMALS] for row in ANIMALS]
    assert matrix == confusion_matrix(gold, predicted, labels=ANIMALS).tolist()
    assert "Confusion matrix" in (run.path / "report.html").read_text()


@pytest.mark.parametrize(
    ("weights", "cause"),
    [({"cow": 2}, "names 'cow', but the labels are"), ([1, 2], "2 weights for the 3 labels")],
)
def test_class_weights_that_do_not_fit_the_labels_are_refused_before_training(bert, tmp_path, weights, cause):
    job = job_for(bert, tmp_path, "single-label", train__class_weights=weights)
    with pytest.raises(UserError, match=cause):
        launcher.train(job.to_dict())
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("file", "keys", "problem", "score"),
    [
        (
            "goemotions-dev.tsv",
            {"data__header": False, "data__columns": {"text": 1, "label": 2}},
            "multi-label",
            "micro_f1",
        ),
        ("jsts-dev.jsonl", {}, "regression", "mse"),
    ],
)
def test_public_files_train(bert, test_data, tmp_path, file, keys, problem, score):
    keys = keys | {"data__eval_size": 40, "data__max_samples": 200, "train__max_steps": 10}
    run = launch(tiny_job(bert, test_data / "classification" / file, tmp_path / "run", **TASK, **keys))
    first, *_, last = run.events("eval")
    assert json.loads((run.final / "training_config.json").read_text())["data"]["problem"] == problem
    assert score in last
    assert last["loss"] < 0.7 * first["loss"]
