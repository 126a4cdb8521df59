"""On PYTHONPATH, this makes a rank's steps take time without using the CPU, or fail.

STEP_FAULTS has a word for each start of the Slurm job: `slow`, `hang`, `crash`, or anything else for none.
"""

import os
import time

_faults = os.environ.get("STEP_FAULTS", "").split()[int(os.environ.get("SLURM_RESTART_COUNT", 0)) :]

if _faults and "ACCELERATE_MIXED_PRECISION" in os.environ:
    from torch.optim.optimizer import register_optimizer_step_post_hook

    _updates = 0

    def _after_update(optimizer, *_):
        global _updates
        if not optimizer.param_groups[0]["lr"]:  # One of the checks before training.
            return
        _updates += 1
        if _faults[0] == "crash" and _updates > 3:
            raise RuntimeError("the optimizer caught fire")
        time.sleep({"slow": 1, "hang": 600 * (_updates > 8)}.get(_faults[0], 0))

    register_optimizer_step_post_hook(_after_update)
