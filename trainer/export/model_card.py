"""The model card: the Hub's metadata, and a record of how the model was trained."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

import jinja2
from huggingface_hub import ModelCardData

from shardrun.trainer.config.data import Source
from shardrun.trainer.config.job import Job
from shardrun.trainer.config.model_files import ADAPTER_CONFIG, ModelFiles
from shardrun.trainer.export.serving import beyond_lora, vllm_command
from shardrun.trainer.export.sharing import public_name, read_lineage, shareable
from shardrun.trainer.model.spec import ModelSpec
from shardrun.trainer.model.towers import MULTIMODAL_CLASSES
from shardrun.trainer.run.events import read_log
from shardrun.trainer.run.files import read_json
from shardrun.trainer.run.folder import RunFolder
from shardrun.trainer.util.text_table import visible
from shardrun.trainer.util.units import format_duration, format_size

# The card warns if PEFT keeps a smaller share of an adapter's output in bf16.
_LEAST_BF16_SHARE = 0.75


def _code(value: Any) -> str:
    """The user's text as inline code, fit for a table's cell."""
    text = visible(value if isinstance(value, str) else json.dumps(value))
    text = " ".join(text.split()).replace("|", "\\|")
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"{fence}{text}{fence}"


def _hub_ids(sources: list[Source]) -> list[str]:
    return list(dict.fromkeys(source.path for source in sources if not Path(source.path).is_absolute()))


def _objective_tags(job: Job) -> list[str]:
    is_default = job.objective == Job.model_fields["objective"].default
    return [] if job.objective.is_own or is_default else [job.objective.name]


def _objective_settings(job: Job) -> dict[str, Any]:
    shared = shareable(job.to_dict())["objective"]
    options = {"name": shared} if isinstance(shared, str) else shared
    return {"objective" if key == "name" else f"objective.{key}": value for key, value in options.items()}


def _metadata(job: Job, files: ModelFiles, library: str, scores: dict[str, dict[str, float]]) -> str:
    pipeline = job.traits.pipeline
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
        for name in [public_name((getattr(job.data, split) or job.data.train)[0].path)]
    ]
    index: dict[str, Any] = {"model-index": [{"name": job.name, "results": results}]} if results else {}
    data = ModelCardData(
        library_name=library,
        pipeline_tag=pipeline,
        base_model=None if Path(files.name).is_absolute() else files.name,
        datasets=_hub_ids(job.data.train) or None,
        tags=["shardrun", *(["lora"] if job.lora else []), *_objective_tags(job)],
        **index,
    )
    return data.to_yaml()


def model_card(
    job: Job, spec: ModelSpec, folder: Path, step: int, scores: dict[str, dict[str, float]],
    gguf: dict[str, str] | None = None, bf16_share: float = 1.0,
) -> str:  # fmt: skip
    """Renders the README.md of the export in `folder`, whose other files must already be there.

    `gguf` describes a GGUF file: its `kind`, the `command` that serves it, and the `verdict` of its check.
    `bf16_share` is how much of an adapter's output PEFT's own forward pass keeps in bf16.
    """
    run, files, adapter = RunFolder.of(job), spec.files, read_json(folder / ADAPTER_CONFIG)
    location, serves = job.export.hub or "path/to/this/folder", job.traits.causal and job.traits.generates
    events = read_log(run.metrics_file).events
    plan, steps = run.read_plan(), [e for e in events if e["event"] == "step" and e["step"] <= step]
    settings = {f"train.{key}": value for key, value in job.to_dict()["train"].items() if value is not None}
    if job.train.schedule != "wsd":
        settings = {key: value for key, value in settings.items() if not key.startswith("train.decay_")}
    if job.model.freeze:
        settings["model.freeze"] = job.model.freeze
    settings |= {f"model.config.{key}": value for key, value in spec.overrides.items()}
    if job.objective.name != job.traits.objective:
        settings = _objective_settings(job) | settings
    if job.lora:
        saved = files.adapter_config()
        kept = {"r": saved["r"], "alpha": saved["lora_alpha"]} if saved else job.lora.model_dump()
        settings |= {f"lora.{key}": value for key, value in kept.items()}
    facts = {
        "Base model": _code(public_name(files.name)) + (f" at `{files.revision}`" if files.revision else ""),
        "SHA-256 of its config.json": _code(
            hashlib.sha256((files.folder / "config.json").read_bytes()).hexdigest()
        ),
        "Data": ", ".join(_code(public_name(source.path)) for source in job.data.train),
        "Steps": f"{step:,}, over {sum(event['tokens'] for event in steps):,} tokens",
        "Size": format_size(
            sum(file.stat().st_size for file in folder.glob("*.gguf" if gguf else "*.safetensors"))
        ),
        "Training time": format_duration(sum(event["seconds"] for event in steps)),
    }
    if plan:
        flops = plan.flops_per_token * sum(event.get("computed_tokens") or 0 for event in steps)
        facts |= {
            "Parameters": f"{plan.parameters.trainable:,} trained, of {plan.parameters.total:,}",
            "Hardware": f"{_code(plan.hardware)}, {plan.backend} on {plan.world_size}, {plan.precision}",
            "FLOPs": f"about {flops:.2g}",
        }
    # A full model has its overrides in its own config.json.
    arguments = dict(spec.overrides) if adapter else {}
    if loses_in_bf16 := bf16_share < _LEAST_BF16_SHARE:
        arguments["dtype"] = "float32"
    trust = ", trust_remote_code=True" if job.model.trust_remote_code else ""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("shardrun.trainer.export", ""),
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["code"] = _code
    return environment.get_template("model_card.md.jinja").render(
        metadata=_metadata(job, files, "gguf" if gguf else "peft" if adapter else "transformers", scores),
        job=job,
        adapter=adapter,
        has_config=(folder / "config.json").exists(),
        generates=(folder / "generation_config.json").exists(),
        auto_class=spec.auto_class,
        multimodal=spec.auto_class in MULTIMODAL_CLASSES,  # PEFT has no class of its own for these.
        location=json.dumps(location),
        gguf=gguf,
        arguments="".join(f", {key}={value!r}" for key, value in arguments.items()) + trust,
        trust=trust,
        bf16_share=f"{max(bf16_share, 0):.0%}" if loses_in_bf16 else None,
        ancestors=read_lineage(folder),
        beyond_lora=beyond_lora(adapter),
        vllm=vllm_command(job, spec, public_name(files.name), location, adapter) if serves else None,
        facts=facts,
        scores=scores,
        settings=settings | {"model.quantization": job.model.quantization},
    )
