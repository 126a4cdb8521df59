from pathlib import Path

import pytest

from shardrun.launcher.hardware import load_hardware
from shardrun.launcher.planning.dry_run import plan_only
from shardrun.trainer.config.job_file import load_job
from support.tiny import make_model

EXAMPLES = Path(__file__).parents[1] / "examples"
# A tiny model of the same family stands in for the Hub's, and reads the example's own data.
SMALL = {
    "quickstart": "llama",
    "causal-lm": "llama",
    "seq2seq": "t5",
    "text-classification": "distilbert",
    "token-classification": "bert",
    "question-answering": "distilbert",
    **dict.fromkeys(("dpo", "kto", "orpo", "simpo", "own-objective", "reward-model", "distill"), "llama"),
}
LARGE = {
    "qlora-8b": ("llama-3.1-8b", "a10g", 1),
    "full-8b": ("llama-3.1-8b", "8xa100-80gb", 8),
    "slurm-70b": ("llama-3-70b", "4x8xh100-80gb", 32),
}


def test_every_example_is_planned_here_and_listed():
    names = {file.stem for file in EXAMPLES.glob("*.yaml")}
    assert names == SMALL.keys() | LARGE.keys()
    assert all(f"`{name}.yaml`" in (EXAMPLES / "README.md").read_text() for name in names)


@pytest.mark.parametrize("name", SMALL)
def test_a_small_example_reads_its_data_and_fits(name, tmp_path):
    job = load_job(EXAMPLES / f"{name}.yaml", model=str(make_model(tmp_path, SMALL[name], weights=False)))
    job = job.updated({"objective.teacher": job.model.name} if job.objective.teacher else {})
    plan = plan_only(job, load_hardware("t4"))
    assert plan.fits
    assert plan.total_steps >= 4 * job.train.epochs


@pytest.mark.parametrize("name", LARGE)
def test_a_large_example_fits_the_hardware_that_it_names(name, test_data):
    model, hardware, gpus = LARGE[name]
    file = EXAMPLES / f"{name}.yaml"
    assert f"--hardware {hardware}\n" in file.read_text()
    plan = plan_only(load_job(file, model=str(test_data / "models" / model)), load_hardware(hardware))
    assert (plan.fits, plan.world_size, plan.offload) == (True, gpus, "none")
