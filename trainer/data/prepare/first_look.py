"""Reads the training rows before they are prepared, to resolve the `auto` keys that depend on them."""

import json
from collections.abc import Callable
from typing import Any

from shardrun.trainer.data.prepare.doubts import Doubts
from shardrun.trainer.data.prepare.survey import Survey
from shardrun.trainer.data.row_encoder import ENCODER_VERSION, RowEncoder
from shardrun.trainer.run.cache import recall, remember


def decide_from_rows(
    encoder: RowEncoder, decide: Callable[[Survey], dict[str, Any]], only_formats: bool = False
) -> dict[str, Any]:
    """Surveys `data.train` without tokenizing it, and returns the dotted keys that `decide` resolves. It is cached.

    With `only_formats`, only each file's first rows are read, and the survey has nothing but its `formats`.
    """
    survey = Survey(encoder, encoder.job.data.train, "train", Doubts(encoder.run_has_begun))
    settings = json.dumps(encoder.settings(), default=str)
    key = ["settled", ENCODER_VERSION, settings, encoder.job.data.model_dump(), survey.identity()]
    if (decided := recall(key)) is None:
        if only_formats:
            survey.find_formats()
        else:
            survey.take(lambda notice: None)  # Preparing the data gives the same notices.
        remember(key, decided := decide(survey))
    return decided
