"""The `cache` command."""

from typing import Annotated

import typer

from shardrun.launcher.commands.arguments import JsonFlag, print_json
from shardrun.trainer.util.errors import UserError


def cache_command(
    prune: Annotated[
        bool, typer.Option("--prune", help="Delete what no running or queued run uses.")
    ] = False,
    older_than: Annotated[
        str | None,
        typer.Option(metavar="DURATION", help="With --prune: keep what was used within this time."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show the cache of tokenized data, or prune it. Pruned data is tokenized again when a run needs it.

    \b
    shardrun cache
    shardrun cache --prune --older-than 7d
    """
    from shardrun.launcher.diagnostics.cache_entries import describe_cache, inspect_cache
    from shardrun.trainer.util.units import parse_duration

    if older_than and not prune:
        raise UserError("--older-than chooses what --prune deletes. Add --prune.")
    try:
        seconds = parse_duration(older_than) if older_than else 0
    except ValueError:
        raise UserError(f"--older-than: {older_than!r} is not a duration. Write it like 12h or 7d.") from None
    cache = inspect_cache(prune, seconds)
    return print_json(cache) if as_json else print(describe_cache(cache))
