"""Sharing this machine's free NVIDIA GPUs among a sweep's runs."""

import os
from contextlib import suppress
from dataclasses import dataclass

from shardrun.launcher.hardware.nvidia import read_driver, visible_gpus
from shardrun.launcher.hardware.profile import Hardware, name_of
from shardrun.launcher.runs.preflight import CheckedJob
from shardrun.launcher.runs.site import Site
from shardrun.trainer.config.plan import Plan
from shardrun.trainer.planning.device import Device, Host
from shardrun.trainer.run.folder import RunFolder
from shardrun.trainer.util.errors import UserError


@dataclass(frozen=True)
class SomeGpus(Site):
    """Some of a machine's GPUs, by UUID, with a proportional share of its cores and memory."""

    machine: Hardware
    gpus: dict[str, Device]

    def detect(self) -> Hardware:
        devices, host = list(self.gpus.values()), self.machine.host
        share = len(devices) / len(self.machine.devices)
        part = Host(cores=max(1, int(host.cores * share)), memory=int(host.memory * share))
        return self.machine.model_copy(update={"devices": devices, "host": part, "name": name_of(devices)})

    def command(self, run: RunFolder, plan: Plan) -> list[str]:
        return ["env", f"CUDA_VISIBLE_DEVICES={','.join(self.gpus)}", *super().command(run, plan)]


def free_gpus(machine: Hardware) -> dict[str, Device]:
    """Return the visible GPUs that no other process is using, by UUID."""
    driver = read_driver() if machine.kind == "cuda" else None
    gpus = visible_gpus(driver.gpus, os.environ.get("CUDA_VISIBLE_DEVICES")) if driver else []
    return {gpu.uuid: gpu.device for gpu in gpus if not gpu.device.used_by_others}


class GpuPool:
    """Lends GPUs to runs. A run that needs more than the pool has gets the whole site, alone."""

    def __init__(self, site: Site) -> None:
        self._site, self._machine = site, site.hardware()
        self._all = free_gpus(self._machine) if type(site) is Site else {}
        self._lent: list[Site] = []

    def needed_by(self, checked: CheckedJob) -> int | None:
        """Return the fewest GPUs on which the job fits with no offload but its own, or None if the pool has too few."""
        from shardrun.launcher.planning.planner import with_own_deepspeed
        from shardrun.launcher.planning.search import make_plan

        if not (gpus := list(self._all.items())):
            return None
        workload = with_own_deepspeed(checked.workload.with_fallback())
        for count in range(1, len(gpus) + 1):
            with suppress(UserError):  # The job pins more ranks.
                plan = make_plan(workload, SomeGpus(self._machine, dict(gpus[:count])).detect())
                if plan.fits and plan.offload in ("none", workload.job.execution.offload):
                    return count
        return None

    def take(self, needed: int | None, waiting: int) -> Site | None:
        """Reserve GPUs for a run, or return None if it must wait. Spare GPUs are divided among the `waiting` runs."""
        free = dict(self._all)
        for place in self._lent:
            if not isinstance(place, SomeGpus) or needed is None:
                return None
            free = {uuid: device for uuid, device in free.items() if uuid not in place.gpus}
        if needed is not None and needed > len(free):
            return None
        gpus = list(free.items())[: max(needed or 0, len(free) // waiting)]
        self._lent.append(self._site if needed is None else SomeGpus(self._machine, dict(gpus)))
        return self._lent[-1]

    def give_back(self, place: Site) -> None:
        self._lent.remove(place)
