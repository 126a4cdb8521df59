"""Rendering `job.sbatch`, as a pure function of what it should request and run."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from importlib.resources import files

from jinja2 import Environment, StrictUndefined

from shardrun.slurm.allocation import FIRST_PORT, PORTS
from shardrun.trainer.util.errors import UserError
from shardrun.trainer.util.secrets import find_secrets

Options = Mapping[str, str | bool]

END_VARIABLE = "SHARDRUN_JOB_END"
"""Set by `job.sbatch`: the time limit of this allocation, in Unix time."""


class ScriptAction(IntEnum):
    """The exit statuses by which `slurm_steps end` tells the batch script what to do next."""

    REQUEUE = 75
    AGAIN = 76
    """Start the ranks again in the same allocation, on a new plan."""


@dataclass(frozen=True)
class BatchScript:
    """Everything that `render` needs to write `job.sbatch`."""

    run: str
    """The run folder."""
    options: Options
    """`#SBATCH` options by their long names. True is a flag."""
    python: str
    workdir: str
    setup: Sequence[str] = ()
    environment: Mapping[str, str] = field(default_factory=dict)
    container: str | None = None
    mounts: Sequence[str] = ()
    gpu_flag: str | None = None
    """The flag that gives an Apptainer container the GPUs, such as `--nv`."""
    own_clock: tuple[str, int] | None = None
    """Set if the job times its own stop: the environment variable for its time limit, and the seconds of `--signal`."""


def _quote(value: str) -> str:
    """Quote a value for bash. `shlex.quote` would do, but shellcheck flags its nested quotes and its quoted `$`."""
    if re.fullmatch(r"[\w@%+=:./-]+", value, re.ASCII):
        return value
    if re.search(r"""["'\\$`]""", value):
        return "$'" + re.sub(r"""["'\\$`]""", lambda match: f"\\x{ord(match[0]):02x}", value) + "'"
    return f"'{value}'"


def _directive(name: str, value: str | bool) -> str:
    if not re.fullmatch(r"[a-z][a-z0-9-]+", name):
        raise UserError(f"slurm.sbatch: {name!r} is not an option's long name. Write it like mail-type.")
    if isinstance(value, bool):
        return f"--{name}"
    if not value.isprintable():
        raise UserError(
            f"The value for sbatch's --{name} has a line break or a control character. Remove it."
        )
    # sbatch reads these lines itself, and no shell does.
    plain = re.fullmatch(r"[\w@%+=:,./-]+", value, re.ASCII)
    return f"--{name}={value}" if plain else f'--{name}="' + re.sub(r'([\\"])', r"\\\1", value) + '"'


def log_pattern(path: str) -> str:
    """Escape a path for `--output`, which expands `%`. Raises `UserError` for a path that it cannot express."""
    if "\\" in path or not path.isprintable():
        raise UserError(f"Slurm cannot log to {path!r}: it has a backslash or a line break. Change `output`.")
    return path.replace("%", "%%")


def refuse_secrets(text: str, environ: Mapping[str, str]) -> None:
    """Raises `UserError` if a batch script holds a secret, since administrators, and often all users, can read it."""
    if secret := next(find_secrets(text, environ), None):
        name = secret.description if secret.description.isidentifier() else "NAME"
        raise UserError(
            f"job.sbatch would hold the secret {secret.description}. Take it out of the job, and export it in the "
            f"shell that submits: the job inherits it. Or read it from a file: export {name}=$(cat ~/.secret)."
        )


def _container_command(script: BatchScript) -> tuple[list[str], list[str]]:
    """Return the command that runs Python, inside Apptainer if need be, and the `srun` options for Pyxis."""
    if script.container is None:
        return [script.python], []
    for path in script.mounts:
        if re.search("[,:]", path):
            raise UserError(f"A container cannot mount {path}: it has a comma or a colon. Rename or move it.")
    mounts = ",".join(f"{path}:{path}" for path in script.mounts)
    if script.container.endswith(".sif") or re.match("(oras|library)://", script.container):
        gpu = [script.gpu_flag] if script.gpu_flag else []
        options = [*gpu, "--bind", mounts, "--pwd", script.workdir]
        return ["apptainer", "exec", *options, script.container, "python3"], []
    # With a name, the job's later steps reuse the image that the first one unpacked.
    values = {"image": script.container, "name": "shardrun", "mounts": mounts, "workdir": script.workdir}
    return ["python3"], [f"--container-{key}={value}" for key, value in values.items()]


def _rendered(template: str, options: Options, **values: object) -> str:
    jinja = Environment(undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
    jinja.filters["quote"] = _quote
    directives = [_directive(name, value) for name, value in options.items() if value is not False]
    source = files("shardrun.slurm").joinpath(template).read_text()
    return jinja.from_string(source).render(directives=directives, **values)


def render(script: BatchScript) -> str:
    program, pyxis = _container_command(script)
    return _rendered(
        "job.sbatch.jinja",
        script.options,
        script=script,
        program=program,
        pyxis=pyxis,
        first_port=FIRST_PORT,
        ports=PORTS,
        end_variable=END_VARIABLE,
        again=int(ScriptAction.AGAIN),
        requeue=int(ScriptAction.REQUEUE),
    )


def render_command(options: Options, setup: Sequence[str], command: Sequence[str]) -> str:
    """Return a batch script that runs the `setup` lines and then one command."""
    return _rendered("command.sbatch.jinja", options, setup=setup, command=command)


def option_names(text: str) -> list[str]:
    """Return the long names of the `#SBATCH` options in a script."""
    return re.findall(r"(?m)^#SBATCH --([\w-]+)", text)
