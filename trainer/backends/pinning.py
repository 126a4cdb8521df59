"""Whether offloaded state may be pinned, which makes its copies faster but can take twice the host memory.

torch rounds each pinned block up to a power of two. From 2.13 it can be told not to, which `library_defaults` does
for DeepSpeed. Under FSDP2 that would be slow, since it pins each gradient anew in every step.
"""

import logging

from shardrun.trainer.config.plan import Plan
from shardrun.trainer.planning.search import has_room
from shardrun.trainer.util.library_defaults import pins_exact_sizes

log = logging.getLogger(__name__)


def may_pin(plan: Plan) -> bool:
    """Whether the host has room for the plan's offloaded state as pinned memory."""
    if plan.device == "cpu":
        return False
    doubled = plan.memory.model_copy(update={"host": 2 * plan.memory.host, "peak": 0})
    if plan.offload == "none" or pins_exact_sizes() or has_room(doubled):
        return True
    log.warning("The offloaded state is not pinned, since torch's rounding could fill the host's memory.")
    return False
