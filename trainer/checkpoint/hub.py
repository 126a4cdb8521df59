"""Pushing an export to the Hugging Face Hub."""

import glob
import sys
from collections.abc import Iterable
from pathlib import Path

from huggingface_hub import HfApi, errors, get_token
from huggingface_hub.utils import validate_repo_id

from shardrun.trainer.config.errors import UserError
from shardrun.trainer.config.model_files import outage
from shardrun.trainer.config.units import format_size
from shardrun.trainer.run.ownership import README, RECORD_FILE

_FREE_PRIVATE_BYTES = 100 * 10**9


class PushError(Exception):
    """The upload failed. The export itself is complete on disk."""


def _reason(error: Exception) -> str:
    text = outage(error) or getattr(error, "server_message", None) or str(error)
    return text.strip().partition("\n")[0].rstrip(".")


def check_push(repository: str) -> int | None:
    """Checks that there is a Hub token that may write to the repository.

    Returns the owner's private storage quota in bytes if the account is known to be a free one, or else None.
    """
    try:
        validate_repo_id(repository)
    except errors.HFValidationError:
        raise UserError(
            f"export.hub: {repository!r} is not a repository's name. Write it as owner/name."
        ) from None
    if get_token() is None:
        raise UserError("export.hub needs a token that may write. Set HF_TOKEN, or run `hf auth login`.")
    try:
        account = HfApi().whoami()
    except Exception as error:
        if cause := outage(error):
            print(f"warning: export.hub: the token could not be checked: {cause}.", file=sys.stderr)
            return None
        raise UserError(
            f"export.hub: the Hub did not accept the token ({_reason(error)}). Check HF_TOKEN and the network."
        ) from None
    if account.get("auth", {}).get("accessToken", {}).get("role") == "read":
        raise UserError("export.hub: the token may only read. Set HF_TOKEN to one that may write.")
    owners = {entry["name"].lower(): entry for entry in (account, *account.get("orgs", []))}
    owner = repository.rpartition("/")[0] or account["name"]
    if owner.lower() not in owners:
        names = ", ".join(entry["name"] for entry in owners.values())
        raise UserError(f"export.hub: the token cannot write to {owner}. Use one of: {names}.")
    pays = any(owners[owner.lower()].get(key) for key in ("isPro", "isEnterprise", "plan"))
    return None if pays else _FREE_PRIVATE_BYTES


def warn_of_quota(export_bytes: int, quota: int | None) -> None:
    """Warns if a private push exceeds the quota. It never refuses, since only the Hub knows the real limit."""
    if quota and export_bytes > quota:
        print(
            f"warning: export.hub: the export takes {format_size(export_bytes)}, and a free account holds "
            f"{quota / 1e9:.0f} GB in private, so the push may fail. Set export.private=false, or use a paid account.",
            file=sys.stderr,
        )


def push(folder: Path, repository: str, private: bool, only: Iterable[str] | None = None) -> str:
    """Uploads the folder and returns the repository's URL. Pushing again uploads only what is missing.

    `only` names an export's own files, so that what the user keeps beside them is not published unasked.
    """
    patterns = None if only is None else [glob.escape(name) for name in (*only, README, RECORD_FILE)]
    try:
        api = HfApi()
        created = api.create_repo(repository, private=private, exist_ok=True)
        api.upload_folder(
            repo_id=created.repo_id,
            folder_path=folder,
            allow_patterns=patterns,
            ignore_patterns=["kept/*", "kept-*/*", ".*.partial-*"],
            commit_message="Upload the fine-tuned model",
        )
    except Exception as error:
        reason = _reason(error)
        full = private and "storage" in reason.lower()
        remedy = "Free some private storage, or make the repository public; then " * full
        raise PushError(
            f"The push to {repository} failed: {reason}. The model is saved in {folder}. "
            f"{remedy}`shardrun export RUN --push` tries again."
        ) from None
    return str(created)
