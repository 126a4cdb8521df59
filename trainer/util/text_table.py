"""Aligned columns of plain text, laid out by rich."""

import io
import re
from collections.abc import Collection, Iterable, Sequence

from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

_GAP = 2
_NARROWEST_WRAPPED = 35
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029]")


def visible(text: str) -> str:
    """Spell out control characters, which would act on the terminal. Tabs and line feeds stay."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


def format_table(
    rows: Iterable[Sequence[str]], *, right: Collection[int] = (), indent: int = 0, width: int | None = None
) -> str:
    """Lay out rows of equal length as lines without borders or colour. A header is the first row.

    `right` holds the indices of the columns that are aligned right. Given a `width`, the last column wraps
    to fit it. Nothing is ever cut or read as markup, and the terminal has no effect on the result.
    """
    cells = [[visible(cell).expandtabs() for cell in row] for row in rows]
    if not cells:
        return ""
    widths = [max(map(cell_len, "\n".join(column).split("\n"))) for column in zip(*cells, strict=True)]
    before_last = sum(widths[:-1]) + _GAP * (len(widths) - 1)
    if width is not None:
        widths[-1] = min(widths[-1], max(width - indent - before_last, _NARROWEST_WRAPPED))
    table = Table.grid(padding=(0, _GAP, 0, 0))
    for index in range(len(widths)):
        last = index == len(widths) - 1
        table.add_column(justify="right" if index in right else "left", no_wrap=not last, overflow="fold")
    for row in cells:
        table.add_row(*map(Text, row))
    output = io.StringIO()
    total = before_last + max(widths[-1], 1)
    console = Console(file=output, width=total, force_terminal=False, force_jupyter=False, color_system=None)
    console.print(table)
    return "\n".join((" " * indent + line).rstrip() for line in output.getvalue().splitlines())
