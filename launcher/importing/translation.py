"""A job under construction from another tool's keys, with a record of what became of each key."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shardrun.trainer.config.job import set_dotted
from shardrun.trainer.util.errors import UserError

NO_EQUAL = "shardrun has no such setting"

_USUAL_NAMES = (
    "role", "from", "content", "value", "user", "human", "assistant", "gpt", "system", "tool", "observation",
    "function_call", "tool_calls", "name", "tool_call_id",
)  # fmt: skip


def is_blank(value: Any) -> bool:
    return value in (None, "", [], {})


def listed(value: Any) -> list[Any]:
    """Return a list from a list, a single value, None, or a comma-separated string."""
    if isinstance(value, str):
        return [part.strip() for part in value.split(",") if part.strip()]
    return value if isinstance(value, list) else [] if value is None else [value]


@dataclass
class Translation:
    """The `source` keys of another tool's file, and the `job` being built from them.

    Every source key ends up in `carried`, `unnecessary` or `not_carried`.
    """

    file: Path
    source: dict[str, Any]
    gpus: int | None
    example_tokens: int | None
    out: Path | None
    trainer: str | None = None
    """The TRL trainer that the user says the file is for."""
    tool: str = ""
    job: dict[str, Any] = field(default_factory=dict)
    carried: dict[str, str] = field(default_factory=dict)
    """Maps a source key to the job key that it became."""
    unnecessary: dict[str, str] = field(default_factory=dict)
    not_carried: dict[str, str] = field(default_factory=dict)
    """Maps a source key to the reason, and never to its value, which may be an access token."""
    notes: list[str] = field(default_factory=list)
    side_files: dict[Path, str] = field(default_factory=dict)
    """The text of other files to write with the job, such as a chat template."""

    def refusal(self, text: str) -> UserError:
        return UserError(f"{self.file}: {text}")

    def refuse_reinforcement(self, sign: str) -> UserError:
        return self.refusal(
            f"{sign} means training on the model's own samples, as in PPO and GRPO, which shardrun does not "
            "support. Import the supervised or preference job that comes before it."
        )

    def get(self, key: str, default: Any = None) -> Any:
        """Return a source key's value, or `default` if it is absent or blank."""
        return default if is_blank(self.source.get(key)) else self.source[key]

    def flag(self, key: str, default: bool = False) -> bool:
        """Read a source key as a boolean. The other tools read YAML 1.1, where `no` and `off` are false."""
        return str(self.get(key, default)).lower() not in ("false", "no", "off", "0")

    def choice(self, key: str, choices: Sequence[str], default: str | None = None) -> str | None:
        """Read a source key that names one of `choices`, in any case. Raises `UserError` for another value."""
        if self.get(key) is None:
            return default
        if (value := str(self.get(key)).strip().lower()) not in choices:
            raise self.refusal(
                f"{key}: {value} is not supported. Use {', '.join(choices[:-1])} or {choices[-1]}."
            )
        return value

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
        """Make a local path relative to the new job file. The other tools' paths start at the working directory.

        `local` says that the text is a path even if it looks like a Hub id.
        """
        path = Path(str(text))
        local = (
            local or os.path.lexists(path) or path.suffix in (".json", ".jsonl", ".csv", ".parquet", ".txt")
        )
        if self.out and local and not path.is_absolute() and not str(text).startswith("~"):
            return os.path.relpath(path, self.out.parent)
        return str(text)

    def put(self, target: str, value: Any, *keys: str) -> None:
        """Set the job's dotted key `target`, and record the source `keys` as carried over to it.

        Source keys whose value this replaces no longer count as carried over.
        """
        section, _, name = target.rpartition(".")
        holder = self.job.get(section) if section else self.job
        if isinstance(holder, dict) and holder.get(name, value) != value:
            self.withdraw(target, f"another key of the file sets {target} too, and counts instead")
        set_dotted(self.job, target, value)
        self.credit(target, *keys)

    def credit(self, target: str, *keys: str) -> None:
        """Record the source `keys` that are set as carried over to `target`, without changing the job."""
        for key in keys:
            if self.get(key) is not None:
                self.carried[key] = target
                self.not_carried.pop(key, None)
                self.unnecessary.pop(key, None)

    def withdraw(self, target: str, reason: str) -> None:
        """Record the source keys that were carried over to `target` as not carried over after all."""
        for key in [key for key, to in self.carried.items() if to == target]:
            del self.carried[key]
            self.not_carried[key] = reason

    def first(self, *keys: str) -> str:
        """Return the first of these source keys that is set, or else the last. Marks the others as overridden by it."""
        chosen = next((key for key in keys if self.get(key) is not None), keys[-1])
        self.needless(f"{chosen} overrides it", *(key for key in keys if key != chosen))
        return chosen

    def copy(self, targets: Mapping[str, str]) -> None:
        """Copy the value of each source key that is set to its job key."""
        for key, target in targets.items():
            if self.get(key) is not None:
                self.put(target, self.source[key], key)

    def _is_open(self, key: str) -> bool:
        return not any(key in account for account in (self.carried, self.unnecessary, self.not_carried))

    def needless(self, reason: str, *keys: str) -> None:
        """Record the source `keys` as unnecessary, if they are set and not yet accounted for."""
        self.unnecessary |= {key: reason for key in keys if self.get(key) is not None and self._is_open(key)}

    def lose(self, reason: str, *keys: str) -> None:
        """Record the source `keys` as not carried over, if they are set and not yet accounted for."""
        self.not_carried |= {key: reason for key in keys if self.get(key) is not None and self._is_open(key)}

    def lose_inner(self, parent: str, keys: Iterable[str], reason: str = NO_EQUAL) -> None:
        """Record keys that are nested under the source key `parent` as not carried over."""
        self.not_carried |= {f"{parent}.{key}": reason for key in keys}

    def lose_unusual(self, parent: str, names: Mapping[str, Any]) -> None:
        """Record as not carried over the nested keys that rename a message's field or role to an unknown name."""
        unusual = [key for key, name in names.items() if str(name) not in _USUAL_NAMES]
        self.lose_inner(
            parent, unusual, "messages are read by their usual names, such as role, content and user"
        )

    def close(self) -> None:
        """Account for every source key that is left: as unnecessary if it is blank, else as not carried over."""
        for key in filter(self._is_open, self.source):
            if is_blank(self.source[key]):
                self.unnecessary[key] = "it is blank"
            else:
                self.not_carried[key] = NO_EQUAL
