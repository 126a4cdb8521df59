"""The Hub when it is busy, failing, out of reach or full."""

import json

import pytest
from huggingface_hub import constants

from shardrun.launcher import slurm_steps
from shardrun.launcher.hardware import load_hardware
from shardrun.launcher.planning.dry_run import plan_only
from shardrun.launcher.runs import preflight
from shardrun.trainer.config.job import Model
from shardrun.trainer.config.model_files import ModelFiles, fetch_weights, find_model
from shardrun.trainer.config.plan import Parameters
from shardrun.trainer.export.hub import PushError, check_push, push
from shardrun.trainer.run.folder import RunFolder
from shardrun.trainer.util.errors import Exit, UserError
from support.commands import contents, succeeds
from support.hub import fake_hub
from support.runs import launch, tiny_job


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with fake_hub() as hub:
        monkeypatch.setenv("HF_TOKEN", hub.variables["HF_TOKEN"])
        settings = {
            "ENDPOINT": hub.address,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_XET": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr("time.sleep", lambda _: None)  # The client waits between its retries.
        yield hub


@pytest.fixture
def job(tiny_llama, chats, tmp_path):
    return tiny_job(tiny_llama, chats, tmp_path / "run", lora=False, export__hub="me/model")


@pytest.mark.parametrize("status", [429, 503])
def test_an_outage_is_not_taken_for_a_wrong_name_or_token(hub, tmp_path, capsys, status):
    hub.outage = status
    with pytest.raises(UserError, match=f"status {status}.*Try again later"):
        find_model(Model(name="org/model"))
    with pytest.raises(UserError, match=f"status {status}.*Try again later"):
        fetch_weights(ModelFiles("org/model", "0" * 40, tmp_path))
    check_push("me/model", private=True)
    assert "the token could not be checked" in capsys.readouterr().err


def test_a_compute_node_plans_again_without_the_hub(hub, job, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_JOB_NUM_NODES", "1")
    run = RunFolder.of(job)
    run.write_job(job)
    assert slurm_steps.begin(run) == Exit.DONE
    assert run.read_plan().fits


@pytest.mark.parametrize(
    ("billions", "private", "pays", "warned"),
    [(70, True, False, True), (8, True, False, False), (70, False, False, False), (70, True, True, False)],
)
def test_an_export_too_large_for_a_free_account_is_warned_of_first(
    hub, job, capsys, billions, private, pays, warned
):
    hub.pays, job = pays, job.updated({"export.private": private})
    size = Parameters(total=billions * 10**9, trainable=billions * 10**9)
    plan = plan_only(job, load_hardware("h100")).model_copy(update={"parameters": size, "precision": "bf16"})
    preflight.check_quota(preflight.preflight(job, None), plan)
    assert ("100 GB in private" in capsys.readouterr().err) == warned


def test_a_push_to_a_full_account_names_the_quota(hub, tmp_path):
    hub.refuses_uploads = True
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(PushError, match=r"storage limit reached.*make the repository public"):
        push(tmp_path, "me/model", private=True)


def test_a_push_replaces_our_earlier_files_and_has_no_local_path(hub, job, tmp_path_factory):
    run = launch(job.updated({"lora": True, "export.hub": None, "train.max_steps": 1}))
    config = run.final / "training_config.json"  # Releases before format 3 wrote the whole job there.
    config.write_text(json.dumps(run.read_job().updated({"slurm.setup": ["wandb login hunter2"]}).to_dict()))
    succeeds("export", run.path, "--hub", "me/model")
    assert "adapter_model.safetensors" in hub.files
    for name, text in hub.files.items():
        assert b"hunter2" not in text, name
        assert bytes(tmp_path_factory.getbasetemp()) not in text, name
    assert (
        json.loads((run.final / "adapter_config.json").read_text())["base_model_name_or_path"]
        == job.model.name
    )
    hub.files["LICENSE"] = b"The user's own."
    succeeds("export", run.path, "--merge", "--hub", "me/model")
    assert hub.files == contents(run.path / "exports/step-000001-merged") | {"LICENSE": b"The user's own."}
    succeeds("export", run.path, "--hub", "me/model")
    assert hub.files.keys() == {*contents(run.final), "LICENSE"}


def test_another_tools_weights_are_neither_deleted_nor_mixed_with(hub, tmp_path):
    hub.created, hub.files = {"private": True}, {"adapter_model.safetensors": b"", "adapter_config.json": b""}
    (tmp_path / "model.safetensors").write_text("")
    with pytest.raises(PushError, match="which shardrun did not push"):
        push(tmp_path, "me/model", private=True)
    assert hub.commits == 0


def test_a_public_repository_is_refused_unless_told(hub, job, tmp_path):
    hub.created = {"private": False}
    with pytest.raises(UserError, match=r"me/model is public.*export\.private=false"):
        preflight.preflight(job, None)
    preflight.preflight(job.updated({"export.private": False}), None)
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(PushError, match="me/model is public"):  # It may have been made public meanwhile.
        push(tmp_path, "me/model", private=True)
    assert hub.commits == 0
    push(tmp_path, "me/model", private=False)
    assert hub.commits == 1
