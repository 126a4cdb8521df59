"""The `report` command."""

from pathlib import Path
from typing import Annotated

import typer

from shardrun.launcher.commands.arguments import JsonFlag, print_json
from shardrun.trainer.config.errors import UserError


def report_command(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="One run's folder, or several.")],
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Absent: RUN/report.html, or ./report.html for several runs."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Write one HTML page about a run, or compare several.

    \b
    shardrun report runs/first
    shardrun report runs/lr-* --out sweep.html
    """
    from shardrun.launcher.watching import current_status
    from shardrun.trainer.config.run_folder import RunFolder, write_text
    from shardrun.trainer.report.page import render_report
    from shardrun.trainer.report.summary import comparison, summarize
    from shardrun.trainer.report.table import comparison_table

    folders = list({folder.path.resolve(): folder for folder in map(RunFolder.open, runs)}.values())
    statuses = [current_status(folder) if folder.status_file.exists() else {} for folder in folders]
    summaries = summarize(folders, statuses)
    page = out or (folders[0].path if len(folders) == 1 else Path()) / "report.html"
    if out and out.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--out {out} is not an HTML file. Give a name such as report.html.")
    if out or not as_json:
        try:
            write_text(page, render_report(summaries))
        except OSError as error:
            raise UserError(f"Cannot write {page}: {error.strerror}. Give --out another file.") from None
    if as_json:
        print_json(comparison(summaries))
    else:
        print(f"{comparison_table(summaries)}\n\nWrote {page}")
