"""The model card: Hub metadata, and how the model came to be."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

import jinja2
from huggingface_hub import ModelCardData

from shardrun.trainer.config.job import Job, Source
from shardrun.trainer.config.run_folder import RunFolder
from shardrun.trainer.config.units import format_duration, format_size
from shardrun.trainer.model.files import ModelFiles

_PIPELINES = {"causal-lm": "text-generation", "seq2seq": "text-generation"}


def _code(value: Any) -> str:
    """The user's text as inline code, fit for a table's cell."""
    text = " ".join((value if isinstance(value, str) else json.dumps(value)).split()).replace("|", "\\|")
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"{fence}{text}{fence}"


def _public_name(name: str) -> str:
    """A card may be published, and a path on the trainer's disk is nobody else's business."""
    return Path(name).name if Path(name).is_absolute() else name


def _hub_ids(sources: list[Source]) -> list[str]:
    return list(dict.fromkeys(source.path for source in sources if not Path(source.path).is_absolute()))


def _metadata(job: Job, files: ModelFiles, adapter: bool, scores: dict[str, dict[str, float]]) -> str:
    pipeline = _PIPELINES.get(job.task, job.task)
    results = [
        {
            "task": {"type": pipeline},
            "dataset": {"name": name, "type": name, "split": split},
            "metrics": [
                {"type": key, "value": value}
                for key, value in values.items()
                if key != "examples" and value is not None
            ],
        }
        for split, values in scores.items()
        for name in [_public_name((getattr(job.data, split) or job.data.train)[0].path)]
    ]
    index: dict[str, Any] = {"model-index": [{"name": job.name, "results": results}]} if results else {}
    data = ModelCardData(
        library_name="peft" if adapter else "transformers",
        pipeline_tag=pipeline,
        base_model=None if Path(files.name).is_absolute() else files.name,
        datasets=_hub_ids(job.data.train) or None,
        tags=["shardrun", *(["lora"] if job.lora else [])],
        **index,
    )
    return data.to_yaml()


def model_card(
    job: Job, files: ModelFiles, auto_class: str, folder: Path, step: int, scores: dict[str, dict[str, float]]
) -> str:
    run, adapter = RunFolder.of(job), (folder / "adapter_config.json").exists()
    plan, steps = run.read_plan(), [event for event in run.events("step") if event["step"] <= step]
    settings = {f"train.{key}": value for key, value in job.to_dict()["train"].items() if value is not None}
    if job.lora:
        saved = files.adapter_config()
        kept = {"r": saved["r"], "alpha": saved["lora_alpha"]} if saved else job.lora.model_dump()
        settings |= {f"lora.{key}": value for key, value in kept.items()}
    facts = {
        "Base model": _code(_public_name(files.name)) + (f" at `{files.revision}`" if files.revision else ""),
        "SHA-256 of its config.json": _code(
            hashlib.sha256((files.folder / "config.json").read_bytes()).hexdigest()
        ),
        "Data": ", ".join(_code(_public_name(source.path)) for source in job.data.train),
        "Steps": f"{step:,}, over {sum(event['tokens'] for event in steps):,} tokens",
        "Size": format_size(sum(file.stat().st_size for file in folder.glob("*.safetensors"))),
        "Training time": format_duration(sum(event["seconds"] for event in steps)),
    }
    if plan:
        flops = plan.flops_per_token * sum(event["computed_tokens"] for event in steps)
        facts |= {
            "Parameters": f"{plan.parameters.trainable:,} trained, of {plan.parameters.total:,}",
            "Hardware": f"{_code(plan.hardware)}, {plan.backend} on {plan.world_size}, {plan.precision}",
            "FLOPs": f"about {flops:.2g}",
        }
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("shardrun.trainer.checkpoint", ""),
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["code"] = _code
    return environment.get_template("model_card.md.jinja").render(
        metadata=_metadata(job, files, adapter, scores),
        job=job,
        adapter=adapter,
        has_config=(folder / "config.json").exists(),
        generates=(folder / "generation_config.json").exists(),
        auto_class=auto_class,
        location=json.dumps(job.export.hub or "path/to/this/folder"),
        facts=facts,
        scores=scores,
        settings=settings | {"model.quantization": job.model.quantization},
    )
