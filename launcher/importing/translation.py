"""A job being made from another tool's keys, with an account of what became of each."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shardrun.trainer.config.errors import UserError
from shardrun.trainer.config.job import set_dotted

NO_EQUAL = "shardrun has no such setting"


def is_blank(value: Any) -> bool:
    return value in (None, "", [], {})


def listed(value: Any) -> list[Any]:
    """A list, one value, or names between commas."""
    if isinstance(value, str):
        return [part.strip() for part in value.split(",") if part.strip()]
    return value if isinstance(value, list) else [] if value is None else [value]


@dataclass
class Translation:
    file: Path
    source: dict[str, Any]
    gpus: int | None
    example_tokens: int | None
    out: Path | None
    tool: str = ""
    job: dict[str, Any] = field(default_factory=dict)
    carried: dict[str, str] = field(default_factory=dict)
    """Source key to the job's key."""
    unnecessary: dict[str, str] = field(default_factory=dict)
    not_carried: dict[str, str] = field(default_factory=dict)
    """Source key to the reason, never to its value: that may be a token."""
    notes: list[str] = field(default_factory=list)
    side_files: dict[Path, str] = field(default_factory=dict)

    def refusal(self, text: str) -> UserError:
        return UserError(f"{self.file}: {text}")

    def refuse_preferences(self, sign: str) -> UserError:
        return self.refusal(
            f"{sign} means preference or reward training, which shardrun does not support. "
            "Import the supervised (SFT) job that comes before it."
        )

    def get(self, key: str, default: Any = None) -> Any:
        return default if is_blank(self.source.get(key)) else self.source[key]

    def flag(self, key: str, default: bool = False) -> bool:
        """The other tools read YAML 1.1, where `no` and `off` are false."""
        return str(self.get(key, default)).lower() not in ("false", "no", "off", "0")

    def number(self, key: str, default: float = 0) -> float:
        value = self.get(key, default)
        try:
            number = float(value)
            return int(number) if number == int(number) else number
        except (TypeError, ValueError, OverflowError):
            raise self.refusal(f"{key} should be a number, not {value!r}.") from None

    def mapping(self, key: str, value: Any) -> dict[str, Any]:
        if not isinstance(value, dict):
            raise self.refusal(f"{key} should hold keys of its own, not {value!r}.")
        return {str(name): inner for name, inner in value.items() if not is_blank(inner)}

    def path(self, text: Any, local: bool = False) -> str:
        """The other tools' paths start from the shell's folder, and a job's from its own file."""
        path = Path(str(text))
        local = (
            local or os.path.lexists(path) or path.suffix in (".json", ".jsonl", ".csv", ".parquet", ".txt")
        )
        if self.out and local and not path.is_absolute() and not str(text).startswith("~"):
            return os.path.relpath(path, self.out.parent)
        return str(text)

    def put(self, target: str, value: Any, *keys: str) -> None:
        set_dotted(self.job, target, value)
        self.credit(target, *keys)

    def credit(self, target: str, *keys: str) -> None:
        self.carried |= {key: target for key in keys if self.get(key) is not None}

    def copy(self, targets: Mapping[str, str]) -> None:
        for key, target in targets.items():
            if self.get(key) is not None:
                self.put(target, self.source[key], key)

    def _is_open(self, key: str) -> bool:
        return not any(key in account for account in (self.carried, self.unnecessary, self.not_carried))

    def needless(self, reason: str, *keys: str) -> None:
        self.unnecessary |= {key: reason for key in keys if self.get(key) is not None and self._is_open(key)}

    def lose(self, reason: str, *keys: str) -> None:
        self.not_carried |= {key: reason for key in keys if self.get(key) is not None and self._is_open(key)}

    def lose_inner(self, parent: str, keys: Iterable[str], reason: str = NO_EQUAL) -> None:
        self.not_carried |= {f"{parent}.{key}": reason for key in keys}

    def close(self) -> None:
        for key in filter(self._is_open, self.source):
            if is_blank(self.source[key]):
                self.unnecessary[key] = "it is blank"
            else:
                self.not_carried[key] = NO_EQUAL
