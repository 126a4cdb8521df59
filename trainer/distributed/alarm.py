"""Tells the other nodes through the rendezvous store that the run has failed. Listeners block, and do not poll."""

import threading
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

_KEY = "alarm"
_LONGEST_WAIT = timedelta(days=1)
_SENDING_SECONDS = 2


class Alarm:
    """A signal that any rank can send to all that `listen`.

    Each call has a thread and a connection of its own, since the store's node may have stopped answering.
    """

    def __init__(self, store: dist.Store) -> None:
        self._store: Any = store  # torch's stubs lack `clone`.
        self.heard: str | None = None
        """What `listen` has learned of a failure, as a sentence."""

    def listen(self) -> None:
        threading.Thread(target=self._wait, name="alarm", daemon=True).start()

    def _wait(self) -> None:
        try:
            store = self._store.clone()
            while not store.check([_KEY]):
                with suppress(dist.DistStoreError):  # The wait has timed out.
                    store.wait([_KEY], _LONGEST_WAIT)
            self.heard = store.get(_KEY).decode() or None
        except dist.DistError:
            self.heard = "The ranks of the main node are gone. See their logs, or that node's."

    def send(self, message: str) -> None:
        """Gives every listener the message. An empty one only ends their wait."""

        def send() -> None:
            with suppress(dist.DistError):
                self._store.clone().set(_KEY, message)

        sender = threading.Thread(target=send, name="alarm", daemon=True)
        sender.start()
        sender.join(_SENDING_SECONDS)
