"""Where one optimizer step of a job spends its time on this machine's first device, by operation.

python scripts/profile_step.py MODEL DATA [KEY=VALUE ...]
"""

import argparse
import os

os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # As the ranks do, before they import torch.

import torch

from shardrun.trainer.config.job_file import load_job
from shardrun.trainer.config.plan import Layout
from shardrun.trainer.data.facts import data_facts
from shardrun.trainer.data.feed import Feed
from shardrun.trainer.data.order import Order
from shardrun.trainer.data.prepare import prepare_data
from shardrun.trainer.device_settings import use_device
from shardrun.trainer.fit.local import plan_for_rank
from shardrun.trainer.loading import load_backend
from shardrun.trainer.ranks import Ranks
from shardrun.trainer.tasks import load_task

SHOWN = 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    arguments = parser.parse_args()
    job = load_job(None, arguments.overrides, model=arguments.model, data=arguments.data)
    task, ranks = load_task(job), Ranks()
    data = prepare_data(job, task.encoding())
    task.configure(data.label_names)
    facts = data_facts(job, data)
    plan = plan_for_rank(task, Layout(backend="single"), facts)
    use_device(ranks, plan)
    backend, plan = load_backend(task, plan, ranks, facts.longest)
    work = Feed(task, backend, data.train, Order(job, data.train), False).work(1, plan.micro_batch_tokens)

    def step() -> None:
        for batch, _ in work.micro_batches:
            backend.accumulate(task.loss, batch.inputs, 1 / work.labels, last=True)
        backend.update(0.0)

    step()  # The first one also creates the optimizer's state.
    with torch.profiler.profile() as profile:
        step()
    on_gpu = ranks.device.type == "cuda"
    times = {
        entry.key: entry.self_device_time_total if on_gpu else entry.self_cpu_time_total
        for entry in profile.key_averages()
        if entry.device_type == torch.autograd.DeviceType.CPU  # A kernel's time is also its operation's.
    }
    total = sum(times.values())
    print(f"{work.tokens:,} tokens in {len(work.micro_batches)} passes, {total / 1e6:.2f} s in operations\n")
    print("| operation | share |\n|---|--:|")
    for name in sorted(times, key=times.__getitem__, reverse=True)[:SHOWN]:
        print(f"| `{name}` | {times[name] / total:.1%} |")


if __name__ == "__main__":
    main()
