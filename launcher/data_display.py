"""What `inspect_data` found, as text for people."""

import re
from collections.abc import Iterator
from typing import Any

from rich.console import Console
from rich.text import Text

_BAR_WIDTH = 40
_SHOWN_CHARACTERS = 600
_SHOWN_LABELS = 12
_COUNTS = {
    "examples": "examples",
    "tokens": "tokens",
    "labels": "labels",
    "truncated": "cut",
    "skipped": "set aside",
}
# A row's own control characters would otherwise act on the terminal.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")

Found = dict[str, Any]


def _visible(text: str) -> str:
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


def _shortened(text: str) -> str:
    half = _SHOWN_CHARACTERS // 2
    if len(text) <= _SHOWN_CHARACTERS + 50:
        return text
    return f"{text[:half]} [... {len(text) - 2 * half:,} more characters ...] {text[-half:]}"


def _example(row: Found, coloured: bool) -> Text:
    shown = Text()
    for piece in row["pieces"]:
        text = _visible(_shortened(piece["text"]))
        if piece["trained"] and not coloured:
            text = f"⟦{text}⟧"
        shown.append(text, "bold green" if piece["trained"] else "dim")
    shown.rstrip()
    return shown


def _bars(counts: dict[str, int]) -> Iterator[str]:
    most, width = max(1, *counts.values()), max(map(len, counts))
    for name, count in counts.items():
        bar = "#" * max(round(_BAR_WIDTH * count / most), count > 0)
        yield f"  {name:>{width}}  {count:>{len(f'{most:,}')},}  {bar}".rstrip()


def _totals(splits: Found) -> Iterator[str]:
    yield " " * 7 + "".join(f"{title:>13}" for title in _COUNTS.values())
    for name, split in splits.items():
        yield f"  {name:<5}" + "".join(f"{split[key]:>13,}" for key in _COUNTS)


def _sources(splits: Found) -> Iterator[str]:
    for name, split in splits.items():
        for source in split["sources"]:
            weight = f", weight {source['weight']:g}" if name == "train" and source["weight"] != 1 else ""
            count = f"{source['examples']:,} example{'s' * (source['examples'] != 1)}"
            yield f"  {name:<5}  {source['name']}: {count}{weight}, read as {source['shape']}"


def _span(low: int, high: int) -> str:
    return f"{low:,}" if low == high else f"{low:,}-{high:,}"


def _lengths(found: Found) -> Iterator[str]:
    train, lengths = found["train"], found["train"]["lengths"]
    yield from _bars({_span(part["from"], part["to"]): part["examples"] for part in train["histogram"]})
    yield f"  Median {lengths['median']:,}, 95% up to {lengths['p95']:,}, longest {lengths['longest']:,}."
    lost = f"{train['truncated']:,} rows are cut and {train['skipped_as_too_long']:,} set aside"
    anything = train["truncated"] or train["skipped_as_too_long"]
    yield f"  At data.max_length={found['max_length']}, {lost if anything else 'nothing is cut'}."
    yield f"  An epoch is {found['examples_per_epoch']:,} examples in {found['steps_per_epoch']:,} steps."
    if (prefix := found["shared_prefix"])["tokens"] >= 1:
        yield (
            f"  Computing shared prefixes once saves about {prefix['tokens']:,.0f} tokens for each example "
            f"({prefix['share']:.0%})."
        )


def _balance(counts: dict[str, int]) -> Iterator[str]:
    ranked = sorted(counts.items(), key=lambda item: -item[1])
    half, hidden = _SHOWN_LABELS // 2, len(ranked) - _SHOWN_LABELS
    lines = list(_bars(dict(ranked if hidden < 4 else ranked[:half] + ranked[-half:])))
    yield from lines if hidden < 4 else [*lines[:half], f"  ... {hidden} more labels ...", *lines[half:]]


def _repeats(splits: Found) -> Iterator[str]:
    def line(pairs: Found, what: str) -> str:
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


def print_data(found: Found, console: Console | None = None) -> None:
    console = console or Console(soft_wrap=True, highlight=False)
    coloured = console.color_system is not None and not console.no_color
    for number, row in enumerate(found["rows"], 1):
        legend = "green" if coloured else "in ⟦ ⟧"
        title = f"Example {number}: {row['origin']}, {len(row['input_ids']):,} tokens (what is trained is {legend})"
        console.print(Text(_visible(title), "bold"), _example(row, coloured), "", sep="\n")
    splits = {name: found[name] for name in ("train", "eval", "test") if found[name]["examples"]}
    sections = {
        "Totals": _totals(splits),
        "Sources": _sources(splits),
        "Tokens in a training example": _lengths(found),
        "Labels in train": _balance(found["train"]["label_balance"]) if found["label_names"] else [],
        "Repeats": list(_repeats(splits)) or ["  No row repeats another, or is in two splits."],
        "Notices": [f"  {notice}" for notice in found["notices"]],
    }
    for title, lines in sections.items():
        if text := "\n".join(lines):
            console.print(Text(title, "bold"), Text(_visible(text)), "", sep="\n")
