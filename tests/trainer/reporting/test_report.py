import json
import os
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import pytest
from typer.testing import CliRunner

from shardrun.launcher.cli import app
from shardrun.trainer.config.job_file import load_job
from shardrun.trainer.reporting.charts import MOST_POINTS, Series, draw, ticks
from shardrun.trainer.reporting.page import write_report
from shardrun.trainer.reporting.summary import summarize
from shardrun.trainer.run.files import write_json
from shardrun.trainer.run.folder import RunFolder
from shardrun.trainer.util.errors import UserError
from support.preparing import assistant, chat, user
from support.runs import launch, tiny_job
from support.tiny import write_rows

MARKUP = """</script><b id="planted">it's "bold" &amp; {{ 7 * 7 }}</b>"""
PRIVATE_KEYS = {
    "slurm__setup": ["wandb login private-1"],
    "slurm__sbatch": {"mail-user": "private-2"},
    "eval__hooks": [{"name": "own.py:judge", "api_key": "private-3"}],
}


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.elements.append(dict(attributes, tag=tag))

    def handle_data(self, data):
        self.text += data

    def having(self, name):
        return [element for element in self.elements if name in element.get("class", "").split()]

    def readings(self):
        return [json.loads(e["data-readings"]) for e in self.elements if "data-readings" in e]


def page_of(*runs):
    write_report(runs, runs[0].path / "page.html")
    return Page((runs[0].path / "page.html").read_text())


def written_run(folder, losses=(), state="finished", **keys):
    keys = {key.replace("__", "."): value for key, value in keys.items()}
    run = RunFolder(folder)
    run.write_job(load_job(None, {"output": str(folder), **keys}, model="a/model", data="a/data"))
    step = {"event": "step", "learning_rate": 1e-4, "tokens": 100, "labels": 10, "seconds": 0.5, "time": 0}
    lines = [
        json.dumps(step | {"step": number, "loss": loss, "grad_norm": loss, "skipped": loss is None})
        for number, loss in enumerate(losses, start=1)
    ]
    if lines:
        run.metrics_file.write_text("\n".join(lines) + "\n")
    if state:
        run.update_status(state=state, step=len(losses), total_steps=len(losses))
    return run


def report(*words):
    return CliRunner().invoke(app, ["report", *map(str, words)], catch_exceptions=False).stdout


@pytest.fixture(scope="module")
def resumed(tiny_llama, chats, tmp_path_factory):
    keys = {
        "data__eval_size": 2,
        "train__epochs": 3,
        "eval__hooks": ["exact_match"],
        "eval__max_new_tokens": 3,
    }
    job = tiny_job(tiny_llama, chats, tmp_path_factory.mktemp("report") / "run", name=MARKUP, **keys)
    launch(job, stop_at=2)
    return launch(job)


def test_a_real_run_shows_its_curves_restart_plan_memory_time_and_samples(resumed):
    page = page_of(resumed)
    losses = [event["loss"] for event in resumed.events("step")]
    assert [float(value) for _, _, value in page.readings()[0]] == pytest.approx(losses, rel=1e-3)
    assert len(page.having("restart")) == len(page.readings()) >= 6
    sample = json.loads((resumed.path / "eval_predictions.jsonl").read_text().splitlines()[0])
    expected = ["Restart from step 2", "predicted", "measured", "saving checkpoints", sample["question"]]
    for text in [*expected, "exact_match", *resumed.read_plan().reasons.values()]:
        assert text in page.text
    assert not [element for element in page.elements if {"src", "href"} & element.keys()]


def test_samples_show_the_question_and_the_base_models_answer(tiny_llama, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [chat(user("name a bird"), assistant("red cat"))] * 2)
    keys = {"data__eval": str(rows), "data__system": "Mind your manners", "eval__hooks": ["exact_match"]}
    keys |= {"eval__every": 30, "train__max_steps": 30, "eval__max_new_tokens": 5}
    run = launch(tiny_job(tiny_llama, rows, tmp_path / "run", lora=False, **keys))
    base = CliRunner().invoke(app, ["predict", str(run.path), "name a bird", "--base"]).stdout[:-1]
    sample = summarize([run])[0].samples[0]
    assert (sample["base_prediction"], sample["prediction"]) == (base, "red cat") != ("red cat", "red cat")
    shown = page_of(run).text.partition("Sample predictions")[2].partition("The job")[0]
    assert "name a bird" in shown and "Before training" in shown and base.strip() in shown
    assert "manners" not in shown


def test_a_browser_runs_its_script_and_shows_users_text_as_text(resumed, tmp_path):
    if not (browser := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    other = written_run(tmp_path / "other", [2.0, None, 1.0], "failed", data__system=MARKUP)
    other.update_status(error=MARKUP)
    other.record("eval", step=3, **{MARKUP: 0.5})
    sample = dict.fromkeys(("origin", "input", "context", "prediction"), MARKUP) | {"references": [MARKUP]}
    (other.path / "eval_predictions.jsonl").write_text(json.dumps(sample))
    write_report([resumed, other], tmp_path / "page.html")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update", "--enable-logging=stderr"]
    flags += [f"--user-data-dir={tmp_path / 'profile'}", *["--no-sandbox"] * (os.geteuid() == 0)]
    command = [browser, *flags, "--dump-dom", (tmp_path / "page.html").as_uri()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    page = Page(done.stdout)
    assert page.elements[0]["data-ready"] == "true"
    assert ":CONSOLE" not in done.stderr
    assert page.text.count(MARKUP) >= 9
    assert not [element for element in page.elements if element["tag"] == "b"]


def test_runs_are_compared_by_what_differs(tmp_path):
    first = written_run(tmp_path / "a" / "run", [4.0, 2.0], train__learning_rate=1e-4)
    second = written_run(tmp_path / "b" / "run", [3.0, 1.0], "stopped", train__learning_rate=3e-4)
    for run in (first, second):
        run.record("eval", step=2, loss=2.5, examples=7)
        run.record("save", step=2, seconds=3.0)
        write_json(run.path / "eval_results.json", {"loss": 1.5, "examples": 7})
    found = json.loads(report(first.path, second.path, "--json"))
    assert found["differences"] == {
        "keys": {"train.learning_rate": [1e-4, 3e-4]},
        "scores": {"train.loss": [3.0, 2.0], "eval.loss": [1.5, 2.5]},
    }
    assert [run["name"] for run in found["runs"]] == ["a/run", "b/run"]
    assert found["runs"][0]["tokens_per_second"] == 200
    assert found["runs"][0]["seconds"] == {"saving checkpoints": 3.0, "training": 1.0}
    table = report(first.path, second.path, "--out", tmp_path / "both.html")
    assert table.splitlines()[2].split() == ["b/run", "stopped", "2", "0.0003", "2", "2.5"]
    assert "train.learning_rate" in Page((tmp_path / "both.html").read_text()).text


def test_runs_that_differ_in_much_get_a_column_each_and_every_score(tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    runs = [written_run(tmp_path / "sft", [2.0], data__system="Be brief. " * 40)]
    runs += [written_run(tmp_path / f"dpo-{n}", [0.6], objective="dpo") for n in range(5)]
    scores = {f"reward_of_a_long_name_{n}": n + 0.5 for n in range(14)}
    write_json(runs[-1].path / "eval_results.json", scores)
    lines = report(*(run.path for run in runs), "--out", tmp_path / "all.html").splitlines()[:-1]
    assert max(map(len, lines)) <= 100
    last_cells = {line.split()[0]: line.split()[-1] for line in lines if line}
    assert {name: float(last_cells[f"eval.{name}"]) for name in scores} == scores


def test_the_users_own_page_is_kept_and_an_unchanged_report_is_replaced(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runs = [written_run(tmp_path / name, [2.0]).path for name in "ab"]
    for name in ("report.html", "named.html"):
        (tmp_path / name).write_text("mine")
    for _ in range(2):
        assert report(*runs).endswith("Wrote report-2.html\n")
        report(*runs, "--out", "named.html")
    kept = [path.relative_to(tmp_path) for path in tmp_path.rglob("*.html") if path.read_text() == "mine"]
    assert sorted(map(str, kept)) == ["kept/named.html", "report.html"]
    edited = (tmp_path / "report-2.html").read_text().replace("2 runs", "Our runs")
    (tmp_path / "report-2.html").write_text(edited)
    assert report(*runs).endswith("Wrote report-3.html\n")


def test_a_report_holds_nothing_of_slurm_and_no_secret(tmp_path):
    run = written_run(tmp_path / "run", [1.0], "failed", **PRIVATE_KEYS)
    run.update_status(error="The proxy http://ada:private-4@proxy.invalid refused.")
    run.record("error", message="GET /models?api_key=private-5 failed.")
    other = written_run(tmp_path / "other", [1.0])
    for text in (page_of(run).text, page_of(run, other).text, report(run.path, other.path, "--json")):
        assert "private-" not in text and "own.py:judge" in text and "proxy.invalid" in text


def test_runs_that_never_started_died_or_diverged_have_a_page(tmp_path):
    assert "No step has been recorded" in page_of(written_run(tmp_path / "new", state=None)).text
    dead = written_run(tmp_path / "dead", [2.0, 1.5, None, 1.0], "running")
    with dead.metrics_file.open("a") as file:
        file.write('{"event": "st')
    report(dead.path)
    page = Page((dead.path / "report.html").read_text())
    assert "Its processes are gone" in page.text
    assert "not finite: step 3" in page.text
    assert re.sub("[^ML]", "", page.having("line")[0]["d"]) == "MLM"
    assert "Training loss" not in page_of(written_run(tmp_path / "nan", [None, None], "failed")).text


def test_every_tasks_samples_are_shown(tmp_path):
    run = written_run(tmp_path / "run", [1.0])
    samples = [
        {"input": "Ada sang", "prediction": ["B-PER", "O"], "reference": ["O", "O"]},
        {"input": "Who?", "context": "x" * 100_000, "prediction": "", "references": [], "score": 0.25},
        {
            "input": "def f():",
            "prediction": "  pass\ud83d",
            "reference": "",
            "samples_passed": 3,
            "passed": False,
        },
    ]
    (run.path / "eval_predictions.jsonl").write_text("\n".join(map(json.dumps, samples)))
    text = page_of(run).text
    assert all(
        part in text
        for part in ("B-PER O", "(no answer)", "score 0.25", "3 of its samples", "failed its tests")
    )
    assert len(text) < 20_000


def test_a_long_run_is_thinned_and_keeps_its_spike(tmp_path):
    losses = [9.0 if step == 12_345 else 1.0 for step in range(30_000)]
    page = page_of(written_run(tmp_path / "long", losses))
    assert (tmp_path / "long" / "page.html").stat().st_size < 200_000
    assert len(page.readings()[0]) <= MOST_POINTS
    heights = [float(point.split(",")[1]) for point in page.having("band")[0]["points"].split()]
    rules = [float(rule["y1"]) for rule in page.having("rule")[:6]]  # At 0, 2, ... 10.
    assert min(heights) == pytest.approx((rules[4] + rules[5]) / 2, abs=0.1)


@pytest.mark.parametrize(
    "values", [[0.0], [2e-4] * 3, [-3.0, 5.0], [1e-9, 1.0, 1.0, 1e300], [0.1, 0.1 + 1e-15]]
)
def test_any_values_lie_inside_the_axes(values):
    chart = draw("", [Series("", 0, list(enumerate(values)), dots=True)], [], len(values), 300)
    assert all(chart.y_ticks[-1][0] <= y <= chart.y_ticks[0][0] for _, y in chart.lines[0].dots)
    assert len({label for _, label in chart.y_ticks}) == len(chart.y_ticks) > 1
    assert ticks(0.3, 2.1) == [0, 0.5, 1, 1.5, 2, 2.5]


def test_a_wrong_folder_or_output_is_refused(resumed, tmp_path):
    with pytest.raises(UserError, match="not a run folder"):
        report(tmp_path)
    with pytest.raises(UserError, match="not an HTML file"):
        report(resumed.path, "--out", resumed.job_file)


def test_it_needs_no_torch(resumed):
    command = [sys.executable, "-X", "importtime", "-m", "shardrun.launcher", "report", resumed.path]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "jinja2" in imported
    assert not re.search(r"\| +torch\b", imported)
