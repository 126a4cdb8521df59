"""The kinds of data parallelism, behind one interface: `base.Backend`.

`single` steps a torch optimizer in one process, and `ddp` and `fsdp` subclass it; these three share
`loss_scale` and `gradient_norm`. `zero` drives DeepSpeed's engine at any stage, and `build_locks` guards the
compiling of its ops. `optimizers` has the optimizers and learning-rate schedules of all four.

Each backend's module exports its class as `BACKEND`, and has a row in `config.traits.BACKENDS`.
"""

from importlib import import_module

from shardrun.trainer.backends.base import Backend
from shardrun.trainer.config.traits import BACKENDS


def backend_class(name: str) -> type[Backend]:
    """Imports only the backend that is asked for, since DeepSpeed is optional and slow to import."""
    return import_module(f"{__name__}.{BACKENDS[name].module}").BACKEND
