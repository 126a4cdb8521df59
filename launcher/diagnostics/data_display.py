"""Printing the result of `inspect_data` for the terminal."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from rich.console import Console
from rich.text import Text

from shardrun.trainer.util.text_table import format_table, visible

_BAR_WIDTH = 40
_SHOWN_CHARACTERS = 600
_SHOWN_LABELS = 12
_STATUSES = ("used", "harmless", "ignored", "unused")
_COUNTS = {
    "examples": "examples",
    "tokens": "tokens",
    "labels": "labels",
    "truncated": "cut",
    "skipped": "set aside",
}

DataReport = dict[str, Any]


def _shortened(text: str) -> str:
    half = _SHOWN_CHARACTERS // 2
    if len(text) <= _SHOWN_CHARACTERS + 50:
        return text
    return f"{text[:half]} [... {len(text) - 2 * half:,} more characters ...] {text[-half:]}"


def _example(row: DataReport, coloured: bool) -> Text:
    shown = Text()
    for piece in row["pieces"]:
        text = visible(_shortened(piece["text"]))
        if piece["trained"] and not coloured:
            text = f"⟦{text}⟧"
        shown.append(text, "bold green" if piece["trained"] else "dim")
    shown.rstrip()
    return shown


def _bars(counts: dict[str, int]) -> list[str]:
    most = max(1, *counts.values())
    rows = [
        (name.replace("\n", "\\n"), f"{count:,}", "#" * max(round(_BAR_WIDTH * count / most), count > 0))
        for name, count in counts.items()
    ]
    return format_table(rows, right=(0, 1), indent=2).split("\n")


def _totals(splits: DataReport) -> str:
    rows = [(name, *(f"{split[key]:,}" for key in _COUNTS)) for name, split in splits.items()]
    return format_table([("", *_COUNTS.values()), *rows], right=range(1, len(_COUNTS) + 1), indent=2)


def _sources(splits: DataReport) -> str:
    rows = []
    for name, split in splits.items():
        for source in split["sources"]:
            weight = f", weight {source['weight']:g}" if name == "train" and source["weight"] != 1 else ""
            count = f"{source['examples']:,} example{'s' if source['examples'] != 1 else ''}"
            rows.append((name, f"{source['name']}: {count}{weight}, read as {source['shape']}"))
    return format_table(rows, indent=2)


def _fields(fields: list[DataReport]) -> str:
    """List each source's fields by status. A field whose status differs between rows also shows its row counts."""
    statuses = Counter((use["split"], use["source"], use["kind"], use["name"]) for use in fields)
    names: dict[tuple[str, str], dict[str, list[str]]] = {}
    for use in sorted(fields, key=lambda use: (use["kind"], _STATUSES.index(use["status"]))):
        name = use["name"].replace("\n", "\\n")
        if statuses[use["split"], use["source"], use["kind"], use["name"]] > 1:
            name += f" ({use['rows']:,} row{'s' if use['rows'] != 1 else ''})"
        of_source = names.setdefault((use["split"], use["source"]), {})
        of_source.setdefault(f"{use['status']} {use['kind']}s", []).append(name)
    rows = [
        (*source, kind, ", ".join(listed))
        for source, kinds in names.items()
        for kind, listed in kinds.items()
    ]
    return format_table(rows, indent=2)


def _span(low: int, high: int) -> str:
    return f"{low:,}" if low == high else f"{low:,}-{high:,}"


def _lengths(found: DataReport) -> Iterator[str]:
    train, lengths = found["train"], found["train"]["lengths"]
    yield from _bars({_span(part["from"], part["to"]): part["examples"] for part in train["histogram"]})
    yield f"  Median {lengths['median']:,}, 95% up to {lengths['p95']:,}, longest {lengths['longest']:,}."
    lost = f"{train['truncated']:,} rows are cut and {train['skipped_as_too_long']:,} set aside"
    anything = train["truncated"] or train["skipped_as_too_long"]
    yield f"  At data.max_length={found['max_length']}, {lost if anything else 'nothing is cut'}."
    unit = "groups" if train["groups"] < train["examples"] else "examples"
    yield f"  An epoch is {found['examples_per_epoch']:,} {unit} in {found['steps_per_epoch']:,} steps."
    if (prefix := found["shared_prefix"])["tokens"] >= 1:
        yield (
            f"  Computing shared prefixes once saves about {prefix['tokens']:,.0f} tokens for each {unit[:-1]} "
            f"({prefix['share']:.0%})."
        )


def _balance(counts: dict[str, int]) -> Iterator[str]:
    ranked = sorted(counts.items(), key=lambda item: -item[1])
    half, hidden = _SHOWN_LABELS // 2, len(ranked) - _SHOWN_LABELS
    lines = _bars(dict(ranked if hidden < 4 else ranked[:half] + ranked[-half:]))
    yield from lines if hidden < 4 else [*lines[:half], f"  ... {hidden} more labels ...", *lines[half:]]


def _repeats(splits: DataReport) -> Iterator[str]:
    def line(pairs: DataReport, what: str) -> str:
        row, twin = pairs["first"][0]
        same_file = row.rpartition(", ")[0] == twin.rpartition(", ")[0]
        return f"  {what}: {pairs['rows']:,}, such as {row} and {twin.rpartition(', ')[2] if same_file else twin}"

    for name, split in splits.items():
        if split["duplicates"]["rows"]:
            yield line(split["duplicates"], f"Rows of {name} that repeat an earlier one")
        if name != "train" and split["also_in_train"]["rows"]:
            yield line(
                split["also_in_train"], f"Rows of {name} that are also in train, which flatters its scores"
            )
        if name != "train" and split["prompt_also_in_train"]["rows"] > split["also_in_train"]["rows"]:
            yield line(split["prompt_also_in_train"], f"Rows of {name} whose input is also in train")


def print_data(found: DataReport, console: Console | None = None) -> None:
    console = console or Console(soft_wrap=True, highlight=False)
    coloured = console.color_system is not None and not console.no_color
    for number, row in enumerate(found["rows"], 1):
        legend = "green" if coloured else "in ⟦ ⟧"
        name = f"Example {number}" + (f" ({row['side']})" if "side" in row else "")
        title = f"{name}: {row['origin']}, {len(row['input_ids']):,} tokens (what is trained is {legend})"
        console.print(Text(visible(title), "bold"), _example(row, coloured), "", sep="\n")
    splits = {name: found[name] for name in ("train", "eval", "test") if found[name]["examples"]}
    sections = {
        "Totals": [_totals(splits)],
        "Sources": [_sources(splits)],
        "Fields": [_fields(found["fields"])],
        "Tokens in a training example": _lengths(found),
        "Labels in train": _balance(found["train"]["label_balance"]) if found["label_names"] else [],
        "Repeats": list(_repeats(splits)) or ["  No row repeats another, or is in two splits."],
        "Notices": [f"  {notice}" for notice in found["notices"]],
    }
    for title, lines in sections.items():
        if text := "\n".join(lines):
            console.print(Text(title, "bold"), Text(visible(text)), "", sep="\n")
