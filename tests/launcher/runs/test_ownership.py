"""shardrun deletes and overwrites only what it wrote, and only while that is as it left it."""

import json
import random
import shutil

import pytest
from safetensors.torch import load_file, save_file

from shardrun.launcher.runs.restarting import clear_run
from shardrun.trainer.checkpoint.folder import checkpoint_path, saved_steps
from shardrun.trainer.checkpoint.retention import remove_leftovers, rotate
from shardrun.trainer.config.job_file import load_job
from shardrun.trainer.run.folder import RunFolder
from support.combinations import slow
from support.commands import command, contents, refusal, succeeds
from support.runs import curve, launch, tiny_job


@pytest.fixture(scope="module")
def finished(tiny_llama, chats, tmp_path_factory):
    keys = {
        "train__max_steps": 4,
        "checkpoint__every": 1,
        "data__eval_size": 2,
        "eval__every": 4,
        "lora__r": 2,
    }
    return launch(tiny_job(tiny_llama, chats, tmp_path_factory.mktemp("owned") / "run", **keys))


@pytest.fixture
def run(finished, tmp_path):
    return RunFolder(shutil.copytree(finished.path, tmp_path / "run"))


def plant(file, text="mine"):
    """Adds the text to a file, which is made if need be, and returns all that it then holds."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("a") as stream:
        stream.write(text)
    return file.read_bytes()


def visible(folder):
    return sorted(name for name in contents(folder) if not name.startswith("."))


def test_a_run_never_replaces_what_its_job_reads(run, chats, tmp_path):
    (tmp_path / "link").symlink_to(run.final)
    (tmp_path / "stacked").mkdir()
    (tmp_path / "stacked/adapter_config.json").write_text(
        json.dumps({"base_model_name_or_path": str(run.final)})
    )
    before = contents(run.path)
    for model in (run.final, tmp_path / "link", tmp_path / "stacked"):
        for flags in ([], ["--restart"]):
            text = refusal("train", "--model", model, "--data", chats, f"output={run.path}", *flags)
            assert "which the job reads as model.name" in text
    for key, value in [
        ("data.test", run.path / "*_results.json"),
        ("model.chat_template", run.final / "chat_template.jinja"),
    ]:
        assert f"reads as {key}" in refusal("train", run.job_file, f"{key}={value}", "--restart")
    assert contents(run.path) == before


def test_an_export_never_replaces_the_model_that_its_run_began_from(run, chats, tmp_path):
    succeeds("export", run.path, "--merge", "--out", tmp_path / "merged")
    second = launch(tiny_job(tmp_path / "merged", chats, tmp_path / "second", train__max_steps=1))
    assert "reads as model.name" in refusal("export", second.path, "--merge", "--out", tmp_path / "merged")


def test_exporting_again_keeps_added_and_edited_files_and_drops_its_own_stale_ones(run, tmp_path):
    out = tmp_path / "ex"
    succeeds("export", run.path, "--out", out)
    added = {name: plant(out / name) for name in ("model.gguf", "samples/one.txt", "README.md")}
    edited = plant(out / "adapter_config.json", "\n")
    text = succeeds("export", run.path, "--merge", "--out", out)
    assert added.items() <= contents(out).items()
    assert (out / "kept/adapter_config.json").read_bytes() == edited
    assert f"Moved to {out / 'kept'}" in text
    assert not list(out.glob("adapter_*")), "Transformers would take the folder for an adapter"
    assert "A model for causal-lm" in (out / "README.shardrun.md").read_text()


def test_finishing_again_keeps_what_was_added_to_final(run):
    mine = {name: plant(run.final / name) for name in ("notes.txt", "README.md")}
    succeeds("train", run.job_file, "train.max_steps=5")
    assert mine.items() <= contents(run.final).items()
    assert json.loads((run.final / "metrics.json").read_text())["step"] == 5
    assert not list(run.path.rglob("kept")), "nothing else was the user's"


def test_a_restart_deletes_the_whole_run_and_nothing_else(run):
    succeeds("eval", run.path)
    names = [
        "evaluations/ratings.csv", "evaluations/final-on-eval/notes.md", "final/model.gguf", "logs/rank-notes.log",
        "checkpoints/step-000004/why.txt", "checkpoints/step-000004-copy/state.json", "tensorboard/plot.png",
        "checkpoints/.step-000004.partial-notes", "exports/old/model.safetensors",
    ]  # fmt: skip
    mine = {name: plant(run.path / name) for name in names}
    mine |= {f"kept/{name}": plant(run.path / name, "# mine\n") for name in ("job.yaml", "metrics.jsonl")}
    clear_run(run)
    assert visible(run.path) == sorted(mine)
    assert mine.items() <= contents(run.path).items()
    assert (saved_steps(run), run.has_final) == ([], False)


def test_rotation_deletes_around_the_users_files(run, finished):
    folder = checkpoint_path(run, 3)
    note, changed = plant(folder / "note.txt"), plant(folder / "part-0000-0000.safetensors")
    checkpoint_path(run, 1).symlink_to(checkpoint_path(finished, 3))
    rotate(run, 1, None)
    remove_leftovers(run)
    assert contents(folder) == {"note.txt": note, "kept/part-0000-0000.safetensors": changed}
    assert (saved_steps(run), saved_steps(finished)) == ([4], [3, 4])


def test_a_copied_runs_job_means_the_copy(run, finished, tmp_path):
    before = contents(finished.path)
    succeeds("train", run.job_file, "--restart", "--stop-at-step", 1)
    assert (len(curve(run)), run.final.exists()) == (1, False)
    assert contents(finished.path) == before
    template = shutil.copy(finished.job_file, tmp_path / "job.yaml")
    assert load_job(template).output == str(finished.path), "outside a run folder it is a job like any other"


def test_out_is_written_through_a_link_and_never_into_a_run(run, finished, tmp_path):
    (tmp_path / "target").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "target")
    succeeds("export", run.path, "--out", tmp_path / "link")
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "target/adapter_model.safetensors").is_file()
    (tmp_path / "to-final").symlink_to(run.final)
    before = contents(run.path)
    for out in (run.logs / "../final", tmp_path / "to-final", checkpoint_path(run, 9), finished.final):
        assert "belongs to the run" in refusal("export", run.path, "--merge", "--out", out)
    assert "is a file" in refusal("export", run.path, "--out", run.job_file)
    assert contents(run.path) == before


def without_records(run):
    """Makes the folder what a release from before the record left."""
    for record in run.path.rglob(".shardrun*.json"):
        record.unlink()
    for folder in run.checkpoints.iterdir():
        state, saved = json.loads((folder / "state.json").read_text()), {}
        for file in folder.iterdir():
            saved |= load_file(file) if file.suffix == ".safetensors" else {}
            file.unlink()
        save_file(saved, folder / "part-0000-0000.safetensors")
        old = {key: value for key, value in state.items() if key not in ("files", "base_model", "checksum")}
        old |= {"format": 1, "tensors": dict.fromkeys(saved, "part-0000-0000.safetensors")}
        (folder / "state.json").write_text(json.dumps(old))


def test_without_a_record_nothing_but_the_checkpoints_events_and_logs_is_deleted(run):
    without_records(run)
    names = ("final/README.md", "final/a.gguf", "checkpoints/step-000003/a")
    mine = {name: plant(run.path / name) for name in names}
    mine["final/kept/generation_config.json"] = plant(run.final / "generation_config.json", "\n")
    for name in ("report.html", "job.yaml", "plan.json", "eval_results.json"):
        mine[f"kept/{name}"] = (run.path / name).read_bytes()
    clear_run(run)
    assert [name for name in visible(run.path) if "kept/" not in name] == sorted(names)
    assert mine.items() <= contents(run.path).items()


def test_without_a_record_a_final_is_kept_whole(run):
    without_records(run)
    before = contents(run.final)
    clear_run(run)
    assert sorted(contents(run.final).values()) == sorted(before.values())
    assert not run.has_final


@pytest.mark.parametrize("seed", [0, slow(1)])
def test_planted_files_outlive_any_commands(run, tmp_path, seed):
    draw, out = random.Random(seed), tmp_path / "ex"
    if seed % 2:
        without_records(run)
    succeeds("export", run.path, "--out", out)
    train = ["train", run.job_file]
    commands = [
        lambda: [*train, f"train.max_steps={draw.randint(5, 7)}"],
        lambda: [*train, "--restart", "--stop-at-step", 2],
        lambda: [*train, "--restart", "export.merge=true"],
        lambda: [*train, "--from", checkpoint_path(run, min(saved_steps(run), default=1))],
        lambda: ["export", run.path, "--out", out, *draw.choice([[], ["--merge"]])],
        lambda: ["export", run.path, "--merge"],
        lambda: ["eval", run.path],
        lambda: ["report", run.path],
    ]
    homes = [
        "",
        "final",
        "logs",
        "checkpoints",
        "evaluations",
        "evaluations/final-on-eval",
        "exports",
        "../ex",
    ]
    homes += [f"checkpoints/step-{step:06d}" for step in range(1, 8)]
    in_place, anywhere, statuses = {}, [], []
    for number, words in enumerate(draw.sample(commands, len(commands))):
        for home in draw.sample(homes, 6):
            file = (
                run.path / home / draw.choice(["{}.txt", "{}/a.json", ".{}", "{}.safetensors"]).format(number)
            ).resolve()
            in_place[file] = plant(file, f"{home} {number}")
        # An edit of one of shardrun's own files. Trailing space keeps JSON and YAML valid.
        own = [
            run.path / name
            for name in visible(run.path)
            if not name.startswith("logs") and name != "status.json"
        ]
        own = [
            file for file in (*own, *out.glob("[!.]*.*")) if file not in in_place and "kept" not in str(file)
        ]
        own = [file for file in own if file.name not in ("metrics.jsonl", "state.json")]
        anywhere += [plant(file, " " * (number + 1) + "\n") for file in draw.sample(own, 2)]
        typed = words()
        statuses.append(command(*typed).status)
        assert {file: file.read_bytes() for file in in_place} == in_place, typed
        everything = list(contents(tmp_path).values())
        # A file that was edited twice begins with its first version.
        assert all(any(found.startswith(edit) for found in everything) for edit in anywhere), typed
    assert set(statuses) <= {0, 2, 3}
    assert statuses.count(2) <= 3, "commands that are refused prove little"
