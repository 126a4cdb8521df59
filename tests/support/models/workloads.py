"""Full-size models as configs alone, measured once for all the planner's tests."""

import tempfile
from functools import cache
from pathlib import Path

from shardrun.trainer.config.job_file import load_job
from shardrun.trainer.data.examples import DataFacts
from shardrun.trainer.planning.workload import Workload


def _llama(hidden, intermediate, layers, heads, kv_heads, vocabulary):
    return {
        "model_type": "llama",
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "max_position_embeddings": 8192,
    }


CONFIGS = {
    "1b": _llama(2048, 5632, 22, 32, 4, 32000),
    "8b": _llama(4096, 14336, 32, 32, 8, 128256),
    "70b": _llama(8192, 28672, 80, 64, 8, 128256),
}


def job_with(overrides=(), model="/model"):
    return load_job(None, overrides, model=str(model), data="/data.jsonl")


@cache
def shape_of(size, lora):
    from transformers import AutoConfig

    from shardrun.trainer.planning.memory.measuring import measure_model
    from shardrun.trainer.resolving.spec import model_spec

    with tempfile.TemporaryDirectory() as folder:
        AutoConfig.for_model(**CONFIGS[size]).save_pretrained(folder)
        return measure_model(model_spec(job_with({"lora": lora}, Path(folder))))


def facts_of(longest, mean=None, **others):
    return DataFacts(1600, mean or longest, longest, 0.5, **others)


def workload(size, *overrides, facts=None):
    job = job_with(overrides)
    return Workload(job, shape_of(size, job.lora is not None), facts)
