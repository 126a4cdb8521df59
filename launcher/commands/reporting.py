"""The `report` command."""

import shutil
from pathlib import Path
from typing import Annotated

import typer

from shardrun.launcher.commands.arguments import JsonFlag, print_json
from shardrun.trainer.util.errors import UserError


def report_command(
    runs: Annotated[
        list[Path], typer.Argument(metavar="RUN...", help="One run's folder, several, or a sweep's.")
    ],
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Default: RUN/report.html, or ./report.html for several runs."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Write one HTML page about a run, or compare several.

    \b
    shardrun report runs/first
    shardrun report runs/first runs/second --out both.html
    """
    from shardrun.launcher.runs.status import current_status
    from shardrun.launcher.sweeps.folder import SweepFolder
    from shardrun.trainer.reporting.page import render_report
    from shardrun.trainer.reporting.page_file import free_page, write_page
    from shardrun.trainer.reporting.summary import comparison, summarize
    from shardrun.trainer.reporting.table import comparison_table
    from shardrun.trainer.run.folder import RunFolder
    from shardrun.trainer.util.text_table import visible

    sweeps = [SweepFolder.at(path) for path in runs]
    named = [
        sweep.runs() if sweep else [RunFolder.open(path)] for path, sweep in zip(runs, sweeps, strict=True)
    ]
    folders = list({folder.path.resolve(): folder for each in named for folder in each}.values())
    if not folders:
        raise UserError(f"No run of {runs[0]} has started. See `shardrun status`.")
    statuses = [current_status(folder) if folder.status_file.exists() else {} for folder in folders]
    summaries = summarize(folders, statuses)
    own = sweeps[0] if len(sweeps) == 1 and sweeps[0] else folders[0] if len(folders) == 1 else None
    page = out or (own.path if own else Path()) / "report.html"
    if out and out.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--out {out} is not an HTML file. Give a name such as report.html.")
    if out or not as_json:
        try:
            home = next(
                (folder for folder in folders if folder.path.resolve() == page.parent.resolve()), None
            )
            if home and page.name == "report.html":
                home.write_text(page.name, render_report(summaries))
            else:
                page = out or free_page(page.parent)
                write_page(page, render_report(summaries))
        except OSError as error:
            raise UserError(f"Cannot write {page}: {error.strerror}. Give --out another file.") from None
    if as_json:
        print_json(comparison(summaries))
    else:
        table = comparison_table(summaries, shutil.get_terminal_size((110, 24)).columns)
        print(f"{table}\n\nWrote {visible(str(page))}")
