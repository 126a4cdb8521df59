"""The dependencies that only some jobs use, which a machine may lack and still train."""

import shlex
import sys
from importlib.util import find_spec

from shardrun.trainer.util.errors import UserError

NEEDED_ONLY_FOR = {"datasets": "data sets on the Hub", "openpyxl": "Excel workbooks", "nltk": "ROUGE"}
STATE_KERNELS = {"causal-conv1d": "causal_conv1d", "flash-linear-attention": "fla", "mamba-ssm": "mamba_ssm"}
"""The packages that run a hybrid's recurrent layers on a GPU, with their modules. Each is an extra of that name."""


def pip_command(package: str) -> str:
    return shlex.join([sys.executable, "-m", "pip", "install", package])


def why_missing(package: str, needed_for: str) -> str | None:
    """Return a message with the install command, or None if the package is installed."""
    if find_spec(package):
        return None
    return f"{needed_for} needs {package}, which is not installed. Run: {pip_command(package)}"


def require_package(package: str, needed_for: str) -> None:
    if message := why_missing(package, needed_for):
        raise UserError(message)
