"""`job.sbatch`, as a pure function of what it should ask for and run."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from importlib.resources import files

from jinja2 import Environment, StrictUndefined

from shardrun.slurm.allocation import FIRST_PORT, PORTS
from shardrun.trainer.config.errors import UserError

Options = Mapping[str, str | bool]

_SECRET_NAME = r"\w*(?:TOKEN|SECRET|PASSWORD|API_KEY|ACCESS_KEY)"
_SECRET_ASSIGNMENT = re.compile(rf"\b({_SECRET_NAME})=[\"']?[\w+-]")
_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{30,}")


class Next(IntEnum):
    """The exit statuses by which the last step of a start tells the script to go on."""

    REQUEUE = 75
    AGAIN = 76


@dataclass(frozen=True)
class Script:
    run: str
    options: Options
    """`#SBATCH` options by their long names. True is a flag."""
    python: str
    workdir: str
    setup: Sequence[str] = ()
    environment: Mapping[str, str] = field(default_factory=dict)
    container: str | None = None
    mounts: Sequence[str] = ()
    gpu_flag: str | None = None
    """Apptainer's, such as `--nv`."""


def _quote(value: str) -> str:
    """Not `shlex.quote`: shellcheck takes its `$` in single quotes, and its nested quotes, for mistakes."""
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
    """`--output` expands `%`, and has no way to write a backslash."""
    if "\\" in path or not path.isprintable():
        raise UserError(f"Slurm cannot log to {path!r}: it has a backslash or a line break. Change `output`.")
    return path.replace("%", "%%")


def refuse_secrets(text: str, environ: Mapping[str, str]) -> None:
    """A job's script can be read by administrators, and on many clusters by everyone."""
    names = [
        name
        for name, value in environ.items()
        if re.fullmatch(_SECRET_NAME, name) and len(value) > 7 and value in text
    ]
    names += _SECRET_ASSIGNMENT.findall(text) + ["HF_TOKEN"] * bool(_HUB_TOKEN.search(text))
    if names:
        raise UserError(
            f"job.sbatch would hold the secret {names[0]}. Take it out of the job, and export it in the shell "
            f"that submits: the job inherits it. Or read it from a file: export {names[0]}=$(cat ~/.secret)."
        )


def _container_words(script: Script) -> tuple[list[str], list[str]]:
    """The command that runs Python, and the options for Pyxis."""
    if script.container is None:
        return [script.python], []
    for path in script.mounts:
        if re.search("[,:]", path):
            raise UserError(f"A container cannot mount {path}: it has a comma or a colon. Rename or move it.")
    mounts = ",".join(f"{path}:{path}" for path in script.mounts)
    if script.container.endswith(".sif") or re.match("(oras|library)://", script.container):
        gpu = [script.gpu_flag] if script.gpu_flag else []
        return [
            "apptainer",
            "exec",
            *gpu,
            "--bind",
            mounts,
            "--pwd",
            script.workdir,
            script.container,
            "python3",
        ], []
    # With a name, the job's later steps reuse the image that the first one unpacked.
    values = {"image": script.container, "name": "shardrun", "mounts": mounts, "workdir": script.workdir}
    return ["python3"], [f"--container-{key}={value}" for key, value in values.items()]


def render(script: Script) -> str:
    jinja = Environment(undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
    jinja.filters["quote"] = _quote
    program, pyxis = _container_words(script)
    return jinja.from_string(files("shardrun.slurm").joinpath("job.sbatch.jinja").read_text()).render(
        script=script,
        directives=[_directive(name, value) for name, value in script.options.items() if value is not False],
        program=program,
        pyxis=pyxis,
        first_port=FIRST_PORT,
        ports=PORTS,
        again=int(Next.AGAIN),
        requeue=int(Next.REQUEUE),
    )
