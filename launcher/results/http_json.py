"""JSON over HTTP, for talking to a model server."""

import http.client
import json
import urllib.error
import urllib.request
from typing import Any
from urllib.parse import urlsplit

from shardrun.trainer.util.errors import UserError

_TIMEOUT_SECONDS = 600
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


class ServerError(UserError):
    """A server could not be reached, refused a request, or did not answer with a JSON object."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


def request_json(url: str, body: Any = None, key: str | None = None) -> dict[str, Any]:
    """POST the body, or GET without one, and return the answer. `key` is sent as a bearer token."""
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    if key:
        request.add_unredirected_header("Authorization", f"Bearer {key}")
    # A cluster's proxy cannot reach a server on this machine.
    handlers = [urllib.request.ProxyHandler({})] if urlsplit(url).hostname in _LOOPBACK else []
    try:
        with urllib.request.build_opener(*handlers).open(request, timeout=_TIMEOUT_SECONDS) as response:
            text = response.read()
    except urllib.error.HTTPError as error:
        said = " ".join(error.read(2000).decode(errors="replace").split())[:300]
        raise ServerError(
            f"{url} answered with status {error.code}: {said or error.reason}.", error.code
        ) from None
    except (OSError, http.client.HTTPException, ValueError) as error:
        raise ServerError(f"{url} cannot be reached: {getattr(error, 'reason', error)}.") from None
    try:
        answer = json.loads(text)
    except ValueError:
        answer = None
    if not isinstance(answer, dict):
        raise ServerError(f"{url} did not answer with a JSON object.")
    return answer
