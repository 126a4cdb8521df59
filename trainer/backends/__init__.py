"""The kinds of data parallelism, behind one interface: `base.Backend`.

`single` steps a torch optimizer in one process, and `ddp` and `fsdp` subclass it. `zero` drives DeepSpeed's engine.
Each of these exports its class as `BACKEND`, and has a row in `config.traits.BACKENDS`.
"""

from importlib import import_module

from shardrun.trainer.backends.base import Backend
from shardrun.trainer.config.traits import BACKENDS


def backend_class(name: str) -> type[Backend]:
    """Imports only the backend that is asked for, since DeepSpeed is optional and slow to import."""
    return import_module(f"{__name__}.{BACKENDS[name].module}").BACKEND
