"""Adapters to export, without a run that trains them."""

import torch

from shardrun.trainer.export.exporter import Export
from shardrun.trainer.model.loading.host import load_on_host
from shardrun.trainer.resolving.spec import model_spec
from support.runs import tiny_job


def adapter_job(base, tmp_path, **keys):
    """The job of an adapter on `base` whose weights are far from their start, as after long training."""
    job = tiny_job(base, tmp_path / "unread.jsonl", tmp_path / "run", model__chat_template=None, **keys)
    model = load_on_host(model_spec(job)).model
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn(parameter.shape, generator=generator)
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    return job.updated({"model.name": str(tmp_path / "adapter")})


def merge(job, folder, precision="fp32"):
    folder.mkdir()
    Export(model_spec(job), job, folder, 0, {}).from_export(precision)
    return folder
