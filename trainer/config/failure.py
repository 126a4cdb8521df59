"""Why a start of a run ended badly. The first rank to know writes it down; the others then just leave."""

from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from shardrun.trainer.config.run_folder import RunFolder


class Failure(BaseModel):
    kind: Literal["refused", "memory", "error"]
    message: str


def _file(run: RunFolder) -> Path:
    return run.path / ".failure"


def has_failed(run: RunFolder) -> bool:
    return _file(run).exists()


def clear_failure(run: RunFolder) -> None:
    _file(run).unlink(missing_ok=True)


def read_failure(run: RunFolder) -> Failure | None:
    try:
        return Failure.model_validate_json(_file(run).read_bytes())
    except (OSError, ValidationError):
        return None


def report_failure(run: RunFolder, failure: Failure) -> bool:
    """False when another rank was first. A full disk must not hide the failure itself."""
    try:
        with _file(run).open("x", encoding="utf-8") as file:
            file.write(failure.model_dump_json())
    except FileExistsError:
        return False
    except OSError:
        return True
    with suppress(OSError):
        run.update_status(state="failed", error=failure.message)
        run.record("error", kind=failure.kind, message=failure.message)
    return True
