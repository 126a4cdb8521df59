"""The time that a reference model, and any other pass without gradients, adds to a run."""

from shardrun.trainer.batching.sampler import steps_per_epoch
from shardrun.trainer.planning.workload import Workload

# A forward pass is half of a step with LoRA, and a third of one that trains every weight.
_FORWARD_SHARE = {True: 1 / 2, False: 1 / 3}


def steps_worth(workload: Workload, total_steps: int) -> float:
    """Return the run's total work in units of one training step, assuming that no reference pass is cached."""
    job, facts, traits = workload.job, workload.facts, workload.job.objective.traits
    passes = traits.further_passes * total_steps
    if traits.uses_reference:
        passes += min(total_steps, steps_per_epoch(job, facts.examples_per_epoch)) if facts else total_steps
    return total_steps + passes * _FORWARD_SHARE[job.lora is not None]
