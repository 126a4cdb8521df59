"""What a model answers before it is trained, which the report shows beside what it answers afterwards."""

from itertools import islice

from shardrun.trainer.data.examples import Split, examples_by_row
from shardrun.trainer.evaluation.predictor import Predictor, TextGenerator
from shardrun.trainer.evaluation.runner import Runner
from shardrun.trainer.run.files import to_json
from shardrun.trainer.run.folder import BASE_PREDICTIONS, RunFolder

SAMPLE_ROWS = 8


def save_base_answers(runner: Runner, predictor: Predictor, split: Split) -> None:
    """Generates for the split's first rows, if the job's evaluations generate at all. A collective."""
    job = predictor.job
    if not isinstance(predictor, TextGenerator) or not (job.eval.hooks or predictor.metrics()):
        return
    rows = list(islice(examples_by_row(split), SAMPLE_ROWS))
    predictor.check_lengths(split, runner.warn)
    # Without hooks a row is generated once, and not for each of its turns or samples.
    plain = type(predictor)(job.updated({"eval.hooks": []}), predictor.spec)
    found = plain.predict_split(runner, split, rows, {})
    if found and runner.backend.ranks.is_main:
        lines = (to_json({key: row[key] for key in ("origin", "prediction")}) + "\n" for row in found)
        with RunFolder.of(job).replacing(BASE_PREDICTIONS, runner.warn) as draft:
            draft.write_text("".join(lines), encoding="utf-8", errors="replace")
