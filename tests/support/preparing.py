"""Preparing data in a test, and reading the result back as text."""

from shardrun.trainer.config.job_file import load_job
from shardrun.trainer.data.examples import IGNORED
from shardrun.trainer.data.prepare import prepare_data
from shardrun.trainer.tasks import load_task


def prepared(model, train, **keys):
    """The task and its data. `data__seed=1` sets `data.seed`. Nothing is held out unless asked."""
    overrides = {"data.train": train if isinstance(train, list | dict) else str(train), "data.eval_size": 0}
    overrides |= {key.replace("__", "."): value for key, value in keys.items()}
    job = load_job(None, overrides, model=str(model))
    task = load_task(job)
    return task, prepare_data(job, task.encoding())


def texts(task, split):
    return [task.vocabulary.tokenizer.decode(split[index].input_ids) for index in range(len(split))]


def trained_texts(task, split):
    examples = [split[index] for index in range(len(split))]
    return [
        task.vocabulary.tokenizer.decode(example.labels[example.labels != IGNORED]) for example in examples
    ]


def user(content, **more):
    return {"role": "user", "content": content, **more}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def chat(*messages, **more):
    return {"messages": list(messages), **more}
