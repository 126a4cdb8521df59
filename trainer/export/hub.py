"""Pushing an export to the Hugging Face Hub."""

import glob
import re
import sys
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from huggingface_hub import HfApi, errors, get_token
from huggingface_hub.utils import filter_repo_objects, validate_repo_id

from shardrun.trainer.config.model_files import ADAPTER_CONFIG, outage
from shardrun.trainer.export.sharing import public_name, shareable
from shardrun.trainer.run.files import read_json, write_json
from shardrun.trainer.run.ownership import README, RECORD_FILE, Written, read_record, write_record
from shardrun.trainer.util.errors import UserError, first_line
from shardrun.trainer.util.file_names import TRAINING_CONFIG
from shardrun.trainer.util.units import format_size

_FREE_PRIVATE_BYTES = 100 * 10**9
_NEVER_PUSHED = ["kept/*", "kept-*/*", ".*.partial-*"]
# The files by which Transformers and PEFT decide what a repository holds.
_WEIGHTS = re.compile(r"adapter_config\.json|(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


class PushError(Exception):
    """The upload failed. The export itself is complete on disk."""


def _reason(error: Exception) -> str:
    return outage(error) or first_line(getattr(error, "server_message", None) or error)


def _why_not_private(repository: str) -> str | None:
    """Says why a push that is meant to be private would not be, if the repository exists and is public."""
    with suppress(errors.RepositoryNotFoundError):
        if not HfApi().repo_info(repository).private:
            return (
                f"{repository} is public. Name another repository or, to publish there, set export.private=false "
                "or pass --public to `shardrun export`"
            )
    return None


def check_push(repository: str, private: bool) -> int | None:
    """Checks that there is a Hub token that may write to the repository, and that it is as private as asked.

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
        whole_name = repository if "/" in repository else f"{account['name']}/{repository}"
        obstacle = _why_not_private(whole_name) if private else None
    except Exception as error:  # The client raises its own errors, its HTTP library's and the system's.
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
    if obstacle:
        raise UserError(f"export.hub: {obstacle}.")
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


def _stage(folder: Path, names: list[str], staging: Path) -> None:
    """Links the files into an empty folder, but rewrites the job and the adapter's config without their local paths."""
    for name in names:
        (staging / name).parent.mkdir(parents=True, exist_ok=True)
        (staging / name).symlink_to((folder / name).absolute())
    job, adapter = read_json(folder / TRAINING_CONFIG), read_json(folder / ADAPTER_CONFIG)
    base = public_name(adapter.get("base_model_name_or_path") or "")
    public = {
        TRAINING_CONFIG: (job, shareable(job)),
        ADAPTER_CONFIG: (adapter, adapter | {"base_model_name_or_path": base}),
    }
    record = read_record(folder / RECORD_FILE)
    for name, (values, shared) in public.items():
        if name in names and values != shared:
            write_json(staging / name, shared)
            if record:
                record.files[name] = Written.of(staging / name)
                write_record(staging / RECORD_FILE, record)


def _outdated(api: HfApi, repository: str, names: list[str]) -> list[str]:
    """The files that an earlier push left in the repository, and that this one does not replace.

    Raises `UserError` if another tool's weights are there, which would be loaded with or instead of these.
    """
    there = set(api.list_repo_files(repository))
    weights = {name for name in there if _WEIGHTS.fullmatch(name)}
    if TRAINING_CONFIG not in there:
        if (left := weights - set(names)) and any(map(_WEIGHTS.fullmatch, names)):
            raise UserError(
                f"it holds {min(left)}, which shardrun did not push, and which would be loaded in place of this model "
                "or on top of it. Delete that there, or name another repository"
            )
        return []
    record = read_record(Path(api.hf_hub_download(repository, RECORD_FILE))) if RECORD_FILE in there else None
    return sorted((weights | set(record.files if record else ())) & there - set(names))


def push(folder: Path, repository: str, private: bool, only: Iterable[str] | None = None) -> str:
    """Uploads the folder in place of any earlier push, and returns the repository's URL.

    `only` names an export's own files, so that what the user keeps beside them is not published unasked. Pushing
    again uploads only what is missing.
    """
    paths = (path.relative_to(folder).as_posix() for path in sorted(folder.rglob("*")) if path.is_file())
    allowed = None if only is None else [glob.escape(name) for name in (*only, README, RECORD_FILE)]
    names = list(filter_repo_objects(paths, allow_patterns=allowed, ignore_patterns=_NEVER_PUSHED))
    try:
        api = HfApi()
        created = api.create_repo(repository, private=private, exist_ok=True)
        if private and (obstacle := _why_not_private(created.repo_id)):
            raise UserError(obstacle)
        outdated = _outdated(api, created.repo_id, names)
        with tempfile.TemporaryDirectory(prefix="shardrun-") as staging:
            _stage(folder, names, Path(staging))
            api.upload_folder(
                repo_id=created.repo_id,
                folder_path=staging,
                delete_patterns=[glob.escape(name) for name in outdated] or None,
                commit_message="Upload the fine-tuned model",
            )
    except Exception as error:  # As in `check_push`.
        reason = _reason(error)
        full = private and "storage" in reason.lower()
        remedy = "Free some private storage, or make the repository public; then " if full else ""
        raise PushError(
            f"The push to {repository} failed: {reason}. The model is saved in {folder}. "
            f"{remedy}`shardrun export RUN --push` tries again."
        ) from None
    return str(created)
