"""Every key of the job's schema either changes a run's identity, or is listed as one that a resume may change."""

import pytest

from shardrun.trainer.checkpoint.run_identity import RunIdentity
from shardrun.trainer.config.auto_keys import AUTO_KEYS
from shardrun.trainer.config.identity import EXECUTION_ONLY, GUARDED_BY_THE_EXAMPLES
from shardrun.trainer.config.job import Job, set_dotted

SCHEMA = Job.model_json_schema()
# The jobs that between them allow every key. A key is tried in each that accepts two values for it.
JOBS = [
    {},
    {"lora": False},
    {"task": "text-classification"},
    {"task": "token-classification"},
    {"task": "seq2seq"},
    *({"objective": {"name": name}} for name in ("dpo", "kto", "simpo", "loss.py:loss")),
    {"objective": {"name": "dpo", "reference": {"name": "reference"}}},
    {"objective": {"name": "distill", "teacher": {"name": "teacher"}}},
    {"train": {"length_curriculum": {"start": 8, "steps": 8}}},
    {"data": {"train": {"path": "a"}, "eval": {"path": "b"}, "test": {"path": "c"}}},
]
VALUES = [
    True, False, 3, 5, 1e-6, 2e-6, 0.25, 0.3, "a", "b", "latin-1", "utf-8", ["a"], [0.5, 0.5], [0.1, 0.1],
    {"prompt": "a"}, {},
]  # fmt: skip


def parts(schema):
    """The alternatives that a value may be, with lists taken for their items."""
    if "$ref" in schema:
        yield from parts(SCHEMA["$defs"][schema["$ref"].rpartition("/")[2]])
    yield schema
    for inner in (*schema.get("anyOf", ()), *([schema["items"]] if "items" in schema else ())):
        yield from parts(inner)


def leaves(schema, prefix=""):
    for name, own in schema["properties"].items():
        sections = [part for part in parts(own) if "properties" in part]
        if sections:
            yield from leaves(sections[0], f"{prefix}{name}.")
        else:
            choices = [
                value for part in parts(own) for value in part.get("enum", [part.get("const")]) if value
            ]
            yield prefix + name, choices


KEYS = dict(leaves(SCHEMA))


def is_execution_only(key):
    return any(f"{key}.".startswith(f"{listed}.") for listed in EXECUTION_ONLY)


def is_guarded(key):
    return key.startswith("data.") and key.rpartition(".")[2] in GUARDED_BY_THE_EXAMPLES


def with_values(start, key):
    """The distinct jobs that values of the key give."""
    jobs = []
    for value in [*KEYS[key], *VALUES, "sft", "dpo"]:
        values = Job.model_validate({"model": {"name": "m"}, "data": {"train": "rows"}} | start).to_dict()
        for split in ("train", "eval", "test"):
            values["data"][split] = values["data"][split][0] if values["data"][split] else []
        if key in ("task", "objective.name"):
            values["objective"] = None
        set_dotted(values, key, value)
        try:
            job = Job.model_validate(values)
        except ValueError:
            continue
        # A key that is left open takes the stored run's value, so it is no change.
        is_auto = key.removeprefix("data.") in AUTO_KEYS and value == "auto"
        if not is_auto and job.to_dict() not in jobs:
            jobs.append(job.to_dict())
    return jobs


def test_the_schema_is_walked_to_its_depth_and_the_list_names_its_keys():
    assert {
        "lora.fresh",
        "data.eval.split",
        "objective.teacher.revision",
        "train.length_curriculum.start",
    } <= {*KEYS}
    assert all(any(f"{key}.".startswith(f"{listed}.") for key in KEYS) for listed in EXECUTION_ONLY)


@pytest.mark.parametrize("key", [key for key in KEYS if not is_execution_only(key) and not is_guarded(key)])
def test_a_key_changes_the_identity(key):
    jobs = next((jobs for start in JOBS if len(jobs := with_values(start, key)) > 1), None)
    assert jobs, f"Add a job to JOBS or a value to VALUES, so that {key} can be tried."
    assert "job" in RunIdentity(jobs[0]).differences(RunIdentity(jobs[1]))


def test_a_key_that_says_where_rows_are_counts_through_the_examples():
    """`test_identity.py` resumes a run with other columns, and is refused unless they give the same examples."""
    assert set(GUARDED_BY_THE_EXAMPLES) == {"path", "encoding", "columns", "ignore"}
    then, now = (
        RunIdentity(with_values({}, "data.train.path")[at], data_fingerprint=f"{at}") for at in (0, 1)
    )
    assert list(now.differences(then)) == ["data_fingerprint"]
