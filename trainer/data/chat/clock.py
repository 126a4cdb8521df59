"""Gives a fixed date to a chat template that writes today's date, so that no token depends on the day."""

from collections.abc import Mapping
from datetime import date
from functools import cache
from typing import Any

from shardrun.trainer.util.errors import UserError

DATE_ARGUMENT = "today"
"""The key of `model.template_args` that holds the date which a template writes as today's."""
# The date that Llama 3's templates write where they are not given the clock.
_FIXED_DATE = date(2024, 7, 26)
_CODES = "aAbBcCdDeFGHIjmMpRSTuUVwWxXyY"


def date_for(source: str, arguments: Mapping[str, Any]) -> date | None:
    """Returns the date to give a template, or None if the template uses none. Raises `UserError` for a bad date."""
    if "strftime_now" not in source:
        return None
    try:
        return date.fromisoformat(str(arguments.get(DATE_ARGUMENT, _FIXED_DATE)))
    except ValueError:
        raise UserError(f"model.template_args.{DATE_ARGUMENT} should be a date such as 2025-03-31.") from None


@cache
def stopped_clock(day: date) -> str:
    """Returns Jinja that defines `strftime_now` for `day`. Transformers lets no Python function replace its own."""
    texts = [[f"%{code}", day.strftime(f"%{code}")] for code in _CODES]
    texts += [[f"%-{code[1]}", text.lstrip("0 ") or "0"] for code, text in texts]
    return (
        "{% macro strftime_now(format) %}{% set written = namespace(text=format) %}"
        f"{{% for code, text in {texts!r} %}}"
        "{% set written.text = written.text.replace(code, text) %}{% endfor %}{{ written.text }}{% endmacro %}{{ '' }}"
    )
