"""Each score against its reference."""

import gzip
import json
import random
import socket
import time
from itertools import combinations

import pytest
import sacrebleu
from rouge_score.rouge_scorer import RougeScorer
from seqeval import metrics as seqeval
from sklearn import metrics as sklearn

from shardrun.trainer.config.job_file import load_job
from shardrun.trainer.evaluation.code_scores import pass_at_k
from shardrun.trainer.evaluation.hooks import Hooks, check_hooks
from shardrun.trainer.evaluation.metrics import ClassificationMetric, EntityMetric, SquadMetric
from shardrun.trainer.evaluation.sandbox import isolation, run_program
from shardrun.trainer.evaluation.text_overlap import Bleu, Rouge
from shardrun.trainer.util.errors import UserError


def scores_of(metric, predictions, references, key="references"):
    for prediction, reference in zip(predictions, references, strict=True):
        metric.add({"prediction": prediction, key: reference})
    return metric.scores()


def test_classes_against_scikit_learn():
    draw = random.Random(0)
    gold, predicted = draw.choices("aaabcd", k=200), draw.choices("abbce", k=200)
    assert scores_of(ClassificationMetric(), predicted, gold, "reference") == pytest.approx({
        "accuracy": sklearn.accuracy_score(gold, predicted),
        "f1": sklearn.f1_score(gold, predicted, average="weighted"),
        "macro_f1": sklearn.f1_score(gold, predicted, average="macro"),
    })  # fmt: skip


@pytest.mark.parametrize("prefixes", ["BI", "BIES"])
def test_entities_against_seqeval(prefixes):
    draw, tags = (
        random.Random(0),
        ["O", *(f"{p}-{kind}" for p in prefixes for kind in ("person", "creative-work"))],
    )
    gold = [draw.choices(tags, k=draw.randint(1, 9)) for _ in range(300)]
    predicted = [[tag if draw.random() < 0.7 else draw.choice(tags) for tag in row] for row in gold]
    expected = {
        name: getattr(seqeval, f"{name}_score")(gold, predicted)
        for name in ("precision", "recall", "f1", "accuracy")
    }
    assert scores_of(EntityMetric(), predicted, gold, "reference") == pytest.approx(expected)


def test_squad_on_cases_worked_by_hand():
    cases = [
        ("The Eiffel Tower!", ["eiffel tower"]),  # Exact, once articles, case and punctuation go.
        ("tower in Paris", ["Eiffel Tower", "in Paris, France"]),  # 2 of 3 words each way.
        ("", ["Paris"]),
        ("", []),  # Rightly no answer.
        ("Paris", []),
    ]
    assert scores_of(SquadMetric(), *zip(*cases, strict=True)) == pytest.approx({
        "exact_match": 40, "f1": 100 * (1 + 2 / 3 + 1) / 5, "answerable_exact_match": 100 / 3, "answerable_f1": 500 / 9,
    })  # fmt: skip


@pytest.fixture(scope="module")
def summaries():
    draw = random.Random(0)
    words = [
        "the",
        "a",
        "models",
        "model",
        "trains",
        "training",
        "3",
        "up-to-date",
        "it's",
        "Nets,",
        "net",
        "we",
    ]

    def text():
        return "\n".join(
            " ".join(draw.choices(words, k=draw.randint(1, 14))) + "." for _ in range(draw.randint(1, 3))
        )

    return ["", *(text() for _ in range(59))], [
        [text() for _ in range(draw.randint(1, 3))] for _ in range(60)
    ]


def test_rouge_against_rouge_score(summaries):
    names = ["rouge1", "rouge2", "rougeL", "rougeLsum"]
    each = [
        RougeScorer(names, use_stemmer=True).score_multi(gold, text)
        for text, gold in zip(*summaries, strict=True)
    ]
    expected = {name: 100 * sum(row[name].fmeasure for row in each) / len(each) for name in names}
    assert scores_of(Rouge(), *summaries) == pytest.approx(expected)


def test_rouge_reads_other_scripts_too():
    scores = scores_of(Rouge(), ["кошка спит", "猫在睡觉"], [["кошка ест"], ["猫在吃饭"]])
    assert scores["rouge1"] == pytest.approx(50)


def test_bleu_against_sacrebleu(summaries):
    predictions, references = summaries
    streams = [[row[at] if at < len(row) else None for row in references] for at in range(3)]
    expected = sacrebleu.corpus_bleu(predictions, streams).score
    assert expected > 1
    assert scores_of(Bleu(), *summaries) == pytest.approx({"bleu": expected})


def test_pass_at_k_is_the_share_of_subsets_with_a_pass():
    for passed in range(7):
        subsets = list(combinations([True] * passed + [False] * (6 - passed), 3))
        assert pass_at_k(6, passed, 3) == pytest.approx(sum(map(any, subsets)) / len(subsets))


def job_with(*hooks, allowed=True):
    return load_job(
        None, {"eval.hooks": list(hooks), "eval.allow_code_execution": allowed}, model="a/b", data="c/d"
    )


def hook_scores(hooks, predictions, rows, references=None, warn=pytest.fail):
    metric = Hooks(job_with(*hooks), warn)
    for number, (prediction, row) in enumerate(zip(predictions, rows, strict=True)):
        metric.add(
            {"prediction": prediction, "references": [references[number] if references else ""], "row": row}
        )
    return metric.scores()


@pytest.mark.slow
def test_humanevals_own_solutions_pass_and_empty_ones_fail(test_data):
    rows = [
        json.loads(line)
        for line in gzip.decompress((test_data / "code/HumanEval.jsonl.gz").read_bytes()).splitlines()
    ]
    hook = {"name": "pass@k", "k": 1, "timeout": 30}
    assert hook_scores([hook], [row["canonical_solution"] for row in rows], rows) == {"pass@1": 1.0}
    assert hook_scores([hook], [""] * len(rows), rows) == {"pass@1": 0.0}


def test_code_in_a_chat_reply_is_found_and_run(test_data):
    rows = [json.loads(line) for line in (test_data / "code/mbpp.jsonl").read_text().splitlines()[1:5]]
    replies = [f"Here it is:\n```python\n{row['code']}\n```\nDone." for row in rows[:3]] + ["I cannot."]
    assert hook_scores(["execution_accuracy"], replies, rows) == {"execution_accuracy": 0.75}


def test_without_tests_a_program_must_print_what_its_reference_does():
    scores = hook_scores(["execution_accuracy"], ["print(2 + 2)", "print(5)"], [{}, {}], ["print(4)"] * 2)
    assert scores == {"execution_accuracy": 0.5}


@pytest.mark.parametrize(
    "source",
    [
        "while True: pass",
        "import time; time.sleep(60)",
        "hog = bytearray(2**31)",
        "while True: print('x' * 10**5)",
        "import os, time\nfor _ in range(40):\n    os.fork() or (time.sleep(9), os._exit(0))\ntime.sleep(1)",
        "raise SystemExit(0)",
        "import os; os._exit(0)",
        "input()",
    ],
)
def test_a_program_that_misbehaves_just_fails(source):
    began = time.monotonic()
    assert not run_program(source, 2).passed
    assert time.monotonic() - began < 10


def test_a_program_gets_an_empty_folder_and_none_of_our_environment(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "secret")
    assert run_program("import os; print(os.environ.get('HF_TOKEN'), os.listdir())", 20) == (
        True,
        "None []\n",
    )


def test_a_program_cannot_reach_a_server_on_this_machine():
    if not isolation():
        pytest.skip("this system allows no network namespace")
    with socket.create_server(("127.0.0.1", 0)) as server:
        source = f"import socket; print(socket.socket().connect_ex({server.getsockname()}) != 0)"
        assert run_program(source, 20) == (True, "True\n")


def test_exact_match_with_a_pattern():
    hook = {"name": "exact_match", "pattern": r"#### (\d+)"}
    scores = hook_scores(
        [hook], ["So #### 7", "#### 8", "7", "#### 7"], [{}] * 4, ["Thus\n#### 7"] * 3 + ["7"]
    )
    assert scores == {"exact_match": 0.5}


def test_extracted_numbers_are_equal_however_they_are_spelled():
    hook = {"name": "exact_match", "pattern": r"#### (\S+)"}
    same = {"1,000": "1000", "$1,450,000.": "1450000", "-2.50": "-2.5", "10.0": "10"}
    other = {"1,00": "100", "100": "1", "0,500": "500", "-3": "3", "007": "7"}
    for pairs, share in ((same, 1), (other, 0)):
        written, wanted = ([f"#### {number}" for number in side] for side in (pairs, pairs.values()))
        assert hook_scores([hook], written, [{}] * len(pairs), wanted) == {"exact_match": share}


def test_a_failing_hook_is_reported_and_the_others_go_on(tmp_path):
    (tmp_path / "own.py").write_text(
        "def longest(predictions, references, rows, scale): return scale * max(map(len, predictions)) + rows[0]['n']\n"
        "def broken(predictions, references): return 1 / 0\n"
    )
    hooks, heard = (
        [f"{tmp_path}/own.py:broken", {"name": f"{tmp_path}/own.py:longest", "scale": 2}, "exact_match"],
        [],
    )
    assert hook_scores(hooks, ["abc"], [{"n": 1}], ["abc"], heard.append) == {"longest": 7, "exact_match": 1}
    assert len(heard) == 1
    assert "ZeroDivisionError" in heard[0]


@pytest.mark.parametrize(
    ("hook", "words"),
    [
        ("pass@k", "eval.allow_code_execution=true"),
        ("rogue", "Did you mean rouge"),
        ("no_such_module:score", "ModuleNotFoundError"),
        ({"name": "exact_match", "pattern": "("}, "cannot be set up"),
        ({"name": "exact_match", "patern": "x"}, "no option 'patern'"),
    ],
)
def test_a_hook_that_cannot_work_is_refused_before_training(hook, words):
    with pytest.raises(UserError, match=words):
        check_hooks(job_with(hook, allowed=False))
