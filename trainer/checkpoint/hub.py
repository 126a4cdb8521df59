"""Pushing an export to the Hugging Face Hub."""

from pathlib import Path

from huggingface_hub import HfApi, errors, get_token
from huggingface_hub.utils import validate_repo_id

from shardrun.trainer.config.errors import UserError


class PushError(Exception):
    """The export is whole on disk, and only its upload failed."""


def check_push(repository: str) -> None:
    """That there is a token, and that it may write there."""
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
        reason = str(error).partition("\n")[0]
        raise UserError(
            f"export.hub: the Hub did not accept the token ({reason}). Check HF_TOKEN and the network."
        ) from None
    if account.get("auth", {}).get("accessToken", {}).get("role") == "read":
        raise UserError("export.hub: the token may only read. Set HF_TOKEN to one that may write.")
    owners = [account["name"], *(organization["name"] for organization in account.get("orgs", []))]
    owner = repository.rpartition("/")[0]
    if owner and owner.lower() not in (name.lower() for name in owners):
        raise UserError(f"export.hub: the token cannot write to {owner}. Use one of: {', '.join(owners)}.")


def push(folder: Path, repository: str, private: bool) -> str:
    """Returns the repository's address. Pushing again uploads only what is missing."""
    try:
        api = HfApi()
        created = api.create_repo(repository, private=private, exist_ok=True)
        api.upload_folder(
            repo_id=created.repo_id, folder_path=folder, commit_message="Upload the fine-tuned model"
        )
    except Exception as error:
        reason = str(error).partition("\n")[0]
        raise PushError(
            f"The push to {repository} failed: {reason}. The model is whole in {folder}; "
            "`shardrun export RUN --push` tries again."
        ) from None
    return str(created)
