"""Preparing data in a test, and reading the result back as text."""

import re
from dataclasses import replace

import yaml

from shardrun.trainer.config.job_file import load_job
from shardrun.trainer.config.model_files import find_model
from shardrun.trainer.data.examples import IGNORED
from shardrun.trainer.resolving.job import resolve
from shardrun.trainer.resolving.spec import row_encoder


def prepared(model, train, begun=False, **keys):
    """The row encoder and its data. `data__seed=1` sets `data.seed`. Nothing is held out unless asked."""
    overrides = {"data.train": train if isinstance(train, list | dict) else str(train), "data.eval_size": 0}
    overrides |= {key.replace("__", "."): value for key, value in keys.items()}
    job = load_job(None, overrides, model=str(model))
    resolved = resolve(job, files=replace(find_model(job.model), begun=begun))
    return row_encoder(resolved.job, resolved.spec), resolved.data


def texts(encoder, split):
    return [encoder.tokenizer.hf.decode(split[index].input_ids) for index in range(len(split))]


def trained_texts(encoder, split):
    examples = [split[index] for index in range(len(split))]
    return [encoder.tokenizer.hf.decode(example.labels[example.labels != IGNORED]) for example in examples]


def user(content, **more):
    return {"role": "user", "content": content, **more}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def chat(*messages, **more):
    return {"messages": list(messages), **more}


def advice(error, key):
    """The value that an error's message tells the user to give that key, as the command line would parse it."""
    found = re.search(rf"{re.escape(key)}=(\S+)", str(error))
    assert found, f"{key} is not in the advice: {error}"
    return yaml.safe_load(found[1].rstrip(".,"))
