"""Each task from its data to its export."""

import json
import random

import pytest
import torch
import transformers
from huggingface_hub import ModelCard
from typer.testing import CliRunner

from shardrun import launcher
from shardrun.launcher.cli import app
from shardrun.trainer.resolving.identity import score_names
from shardrun.trainer.resolving.job import resolve
from support.combinations import grid, slow
from support.runs import assert_same_curve, curve, launch, tiny_job, train_only
from support.tiny import WORDS, make_model, make_tokenizer, write_rows

ANIMALS = ("cat", "dog", "bird")


def rows_of(task, count):
    """Whatever the task, the answer is the animal in the text."""
    draw = random.Random(count)
    for _ in range(count):
        words, animal = draw.choices(WORDS[:20], k=draw.randint(2, 14)), draw.choice(ANIMALS)
        words.insert(at := draw.randint(0, len(words)), animal)
        text = " ".join(words)
        yield {
            "causal-lm": {"prompt": text, "response": f"a {animal}"},
            "seq2seq": {"source": text, "target": f"a small {animal} in the house"},
            "text-classification": {"text": text, "label": animal},
            "token-classification": {
                "tokens": words,
                "tags": [f"B-{w}" if w == animal else "O" for w in words],
            },
            "question-answering": {
                "question": "which",
                "context": "of " * 20 * (at % 2) + text,
                "answer": animal,
            },
        }[task]


TASKS = {
    "causal-lm": ("llama", "CausalLM", {"eval__hooks": ["exact_match", "rouge"], "eval__max_new_tokens": 5}),
    "seq2seq": (
        "t5",
        "Seq2SeqLM",
        {"eval__max_new_tokens": 9, "eval__num_beams": 2, "data__prefix": "name: "},
    ),
    "text-classification": ("bert", "SequenceClassification", {}),
    "token-classification": ("bert", "TokenClassification", {}),
    "question-answering": ("bert", "QuestionAnswering", {"data__max_length": 24, "data__stride": 4}),
}
QUICK_LAYOUTS = {("seq2seq", False), ("token-classification", False), ("question-answering", True)}


@pytest.fixture(scope="module", params=TASKS)
def job_for(request, tmp_path_factory):
    task, folder = request.param, tmp_path_factory.mktemp("task")
    architecture, _, own = TASKS[task]
    sizes = {} if architecture == "t5" else {"initializer_range": 0.1}
    model = make_model(folder / "model", architecture, **sizes)
    train, held = (
        write_rows(folder / f"{name}.jsonl", rows_of(task, count))
        for name, count in [("train", 61), ("eval", 7)]
    )

    def job(name, **keys):
        keys = {"task": task, "data__eval": str(held), "eval__every": "epoch", **own, **keys}
        return tiny_job(model, train, folder / name, **keys)

    return job


def results(run):
    return json.loads((run.path / "eval_results.json").read_text())


def predictions(file):
    return [json.loads(line)["prediction"] for line in file.read_text().splitlines()]


def command(*words, **options):
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False, **options)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.mark.parametrize(
    ("job_for", "lora", "backends"),
    [
        (pytest.param if (task, lora) in QUICK_LAYOUTS else slow)(task, lora, backends)
        for task in TASKS
        for lora, backends in [(True, ["zero2", "zero3"]), (False, ["ddp", "fsdp"])]
    ],
    indirect=["job_for"],
)
def test_every_layout_gives_one_curve_and_one_score(job_for, lora, backends):
    keys = {
        "lora": lora,
        "train__max_steps": 3,
        "train__optimizer": "sgd",
        "execution__micro_batch_tokens": 24,
    }
    alone = launch(job_for(f"single-{lora}", **keys | {"execution__micro_batch_tokens": 4096}))
    for backend in backends:
        run = launch(job_for(backend, **keys), backend, 2)
        assert_same_curve(run, alone)
        assert results(run) == pytest.approx(results(alone), rel=1e-4)
        assert predictions(run.path / "eval_predictions.jsonl") == predictions(
            alone.path / "eval_predictions.jsonl"
        )
    assert results(alone)["examples"] == 7
    job = alone.read_job()
    if not job.eval.hooks:
        assert results(alone).keys() == {
            "loss",
            "examples",
            *score_names(job, resolve(job).data),
        }


@pytest.mark.parametrize(
    "job_for", [task if task == "causal-lm" else slow(task) for task in TASKS], indirect=True
)
def test_dropout_is_on_from_an_adapters_first_step_and_a_resume_repeats_it(job_for):
    keys = {"lora": True, "train__max_steps": 3, "eval__every": 1}
    dropout = {"causal-lm": "attention_dropout", "seq2seq": "dropout_rate"}
    config = {dropout.get(job_for("plain").task, "attention_probs_dropout_prob"): 0.5}
    plain = train_only(job_for("plain", **keys), stop_at=1)
    whole = train_only(job_for("dropping", model__config=config, **keys))
    assert curve(whole)[0] != pytest.approx(curve(plain)[0], rel=1e-5)
    job = job_for("resumed", model__config=config, **keys)
    train_only(job, stop_at=1)
    assert_same_curve(train_only(job), whole, 1e-6)


def test_data_shows_the_answer_as_what_is_trained(job_for):
    job = job_for("shown")
    shown = launcher.data(job.to_dict(), rows=61)["rows"]
    trained = {piece["text"] for row in shown for piece in row["pieces"] if piece["trained"]}
    expected = {
        "causal-lm": {f"a {animal}<|im_end|>" for animal in ANIMALS},
        "seq2seq": {f"a small {animal} in the house<|endoftext|>" for animal in ANIMALS},
        "text-classification": set(ANIMALS),
        "token-classification": {"O", *(f"B-{animal}" for animal in ANIMALS)},
        "question-answering": {"no answer here", *ANIMALS},
    }
    assert trained == expected[job.task]


@torch.no_grad()
def plainly(task, model, tokenizer, row):
    """The prediction, with transformers alone. The question's context is one window."""
    if task == "causal-lm":
        chat = [{"role": "user", "content": row["prompt"]}]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt", return_dict=True
        )
        new = model.generate(input_ids=inputs["input_ids"], max_new_tokens=5)[
            0, inputs["input_ids"].shape[1] :
        ]
        return tokenizer.decode(new, skip_special_tokens=True).partition("\n")[0]
    if task == "seq2seq":
        ids = tokenizer("name: " + row["source"], return_tensors="pt")["input_ids"]
        return tokenizer.decode(
            model.generate(input_ids=ids, max_new_tokens=9, num_beams=2)[0], skip_special_tokens=True
        )
    if task == "text-classification":
        return model.config.id2label[
            int(model(**tokenizer(row["text"], return_tensors="pt")).logits.argmax())
        ]
    if task == "token-classification":
        inputs = tokenizer(row["tokens"], is_split_into_words=True, return_tensors="pt")
        best = model(**inputs).logits[0].argmax(dim=1)
        return [
            model.config.id2label[int(best[inputs.word_ids().index(word)])]
            for word in range(len(row["tokens"]))
        ]
    inputs = tokenizer(row["question"], row["context"], return_tensors="pt")
    output = model(**inputs)
    starts, ends = output.start_logits[0], output.end_logits[0]
    inside = [at for at, part in enumerate(inputs.sequence_ids()) if part == 1]
    spans = [(0, 0), *((first, last) for first in inside for last in inside if first <= last)]
    first, last = max(spans, key=lambda span: starts[span[0]] + ends[span[1]])
    return tokenizer.decode(inputs["input_ids"][0, first : last + 1], skip_special_tokens=True)


@pytest.mark.parametrize(("job_for", "lora"), grid(zip(TASKS), [(False,), (True,)]), indirect=["job_for"])
def test_it_learns_and_its_export_predicts_the_same_in_plain_transformers(job_for, tmp_path, lora):
    job = job_for(f"learned-{lora}", lora=lora, train__epochs=8, train__learning_rate=0.01 if lora else 0.005)
    run, task = launch(job.updated({"eval.every": 1000})), job.task
    score = {"causal-lm": "rouge1", "seq2seq": "rouge1"}.get(task, "f1")
    scale = 1 if task.endswith("classification") else 100
    assert results(run)[score] > 0.45 * scale
    base = json.loads(command("eval", run.path, "--base", "--json"))
    assert base[score] < results(run)[score]
    assert json.loads(command("eval", run.path, "--json")) == pytest.approx(results(run), rel=1e-3, abs=1e-5)

    rows = list(rows_of(task, 7))
    answer_columns = ("response", "target", "label", "tags", "answer")
    unanswered = write_rows(
        tmp_path / "new.jsonl", [{k: v for k, v in r.items() if k not in answer_columns} for r in rows]
    )
    ours = [
        json.loads(line)["prediction"]
        for line in command("predict", run.path, "--file", unanswered).splitlines()
    ]
    assert ours == predictions(run.path / "eval_predictions.jsonl")

    command("export", run.path, "--merge", "--out", tmp_path / "merged")
    models = [getattr(transformers, f"AutoModelFor{TASKS[task][1]}").from_pretrained(tmp_path / "merged")]
    card = ModelCard.load(run.final / "README.md")
    assert {result.metric_type: result.metric_value for result in card.data.eval_results}[score] == results(
        run
    )[score]
    snippet = {}
    exec(
        card.text.split("```")[1].removeprefix("python").replace("path/to/this/folder", str(run.final)),
        snippet,
    )
    short = [at for at, row in enumerate(rows) if len(row.get("context", "").split()) < 16]
    for model in (*models, snippet["model"]):
        assert [plainly(task, model, snippet["tokenizer"], rows[at]) for at in short] == [
            ours[at] for at in short
        ]
    if task == "question-answering":
        assert any(ours[at] == row["answer"] for at, row in enumerate(rows) if at not in short), (
            "past the first window"
        )


def test_a_tag_that_only_eval_has_is_scored_as_missed(tmp_path):
    train = write_rows(tmp_path / "train.jsonl", [{"tokens": ["cat", "of"], "tags": ["B-pet", "O"]}] * 5)
    held = write_rows(
        tmp_path / "eval.jsonl", [{"tokens": ["cat", "of", "city"], "tags": ["B-pet", "O", "B-place"]}]
    )
    keys = {"task": "token-classification", "data__eval": str(held), "train__epochs": 10}
    run = launch(tiny_job(make_model(tmp_path / "model", "bert"), train, tmp_path / "run", **keys))
    assert results(run)["recall"] == 0.5


@pytest.mark.slow
def test_generated_code_keeps_its_indentation_and_loses_its_end_token(tmp_path):
    row = {"prompt": "def one():\n", "canonical_solution": "    return 1\n", "entry_point": "one"}
    data = write_rows(tmp_path / "code.jsonl", [row | {"test": "def check(f):\n    assert f() == 1"}] * 2)
    hooks = [{"name": "pass@k", "k": [1, 3], "temperature": 0.2, "timeout": 30}, "execution_accuracy"]
    keys = {"lora": False, "data__eval": str(data), "eval__hooks": hooks, "eval__allow_code_execution": True}
    model = make_model(tmp_path / "model", tokenizer=make_tokenizer(None))
    run = launch(
        tiny_job(
            model, data, tmp_path / "run", train__epochs=40, eval__every=40, eval__max_new_tokens=20, **keys
        )
    )
    assert predictions(run.path / "eval_predictions.jsonl") == [row["canonical_solution"]] * 2
    assert [results(run)[name] for name in ("pass@1", "pass@3", "execution_accuracy")] == [1, 1, 1]

    hot = ["eval.hooks=[{name: pass@k, k: 2, temperature: 9}]", "eval.max_new_tokens=4"]
    drawn = []
    for ranks in ([], ["execution.processes_per_node=2", "execution.backend=fsdp"]):
        command("eval", run.path, *hot, *ranks)
        lines = (run.path / "evaluations/final-on-eval/predictions.jsonl").read_text().splitlines()
        drawn.append([text for line in lines for text in json.loads(line)["samples"]])
    assert drawn[0] == drawn[1]
    assert len(set(drawn[0])) == 4
