"""Finds llama.cpp's converter, quantizer and server, and runs the first two."""

import os
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from shardrun.trainer.util.errors import UserError, missing_extra

FOLDER_VARIABLE = "SHARDRUN_LLAMA_CPP"
UNQUANTIZED = ("F32", "F16", "BF16")
_CONVERTER, _QUANTIZER, _SERVER = "convert_hf_to_gguf.py", "llama-quantize", "llama-server"
_HOW_TO_GET = (
    "The programs are in conda-forge's and Homebrew's llama.cpp, and the converter is in a clone of "
    f"https://github.com/ggml-org/llama.cpp. Name their folder with --llama-cpp or {FOLDER_VARIABLE}, "
    "or put them on the PATH."
)
# What the converter and the quantizer say, and what it means for the user.
_UNSUPPORTED = {
    r"Model \w+ is not supported": "this llama.cpp does not know the model's architecture. Update it",
    r"pre-tokenizer was not recognized": "this llama.cpp does not know the model's tokenizer. Update it",
}
_OTHER_CAUSES = {
    r"No space left|Disk quota": "the disk is full. Free some space, or give --out another folder",
    r"(?i)importance matrix|requires an imatrix": "that type needs an importance matrix. Choose one such as Q4_K_M",
}


def last_lines(text: str) -> str:
    return "\n".join(f"  {line[:200]}" for line in text.strip().splitlines()[-4:])


def _run(command: Sequence[str | Path]) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            list(map(str, command)), stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
            text=True, errors="replace", check=False,
        )  # fmt: skip
    except OSError as error:
        raise UserError(f"{command[0]} cannot be run: {error.strerror}. {_HOW_TO_GET}") from None


def _known_cause(output: str, causes: Mapping[str, str]) -> str | None:
    return next((cause for pattern, cause in causes.items() if re.search(pattern, output)), None)


def _insist(done: subprocess.CompletedProcess[str], name: str) -> None:
    if done.returncode:
        if cause := _known_cause(done.stdout, _UNSUPPORTED | _OTHER_CAUSES):
            raise UserError(f"{name} failed: {cause}.")
        raise UserError(f"{name} failed. A newer llama.cpp may help. It said:\n{last_lines(done.stdout)}")


@dataclass(frozen=True)
class LlamaCpp:
    """Where llama.cpp's three tools are. `server` is None if it was not asked for."""

    converter: Path
    quantizer: Path
    server: Path | None

    def checked_type(self, name: str) -> str:
        """Return a quantization type as the quantizer spells it, or raise `UserError` with the known types."""
        usage = _run([self.quantizer, "--help"]).stdout
        if not (known := re.findall(r"(?m)^\s*\d+\s+or\s+(\w+)\s*:", usage)):
            raise UserError(
                f"{self.quantizer} does not work. Install it again. It said:\n{last_lines(usage)}"
            )
        if name.upper() not in known:
            raise UserError(f"--gguf: there is no type {name!r}. Choose one of {', '.join(sorted(known))}.")
        return name.upper()

    def _convert(self, model: Path, file: Path, *options: str) -> subprocess.CompletedProcess[str]:
        return _run([sys.executable, self.converter, model, "--outfile", file, *options])

    def check_supports(self, model: Path, scratch: Path) -> None:
        """Raise `UserError` if the converter does not know the model's architecture or tokenizer. Reads no weights."""
        output = self._convert(model, scratch / "vocabulary.gguf", "--vocab-only").stdout
        if cause := _known_cause(output, _UNSUPPORTED):
            raise UserError(f"{_CONVERTER} failed: {cause}.")

    def convert(self, model: Path, file: Path, dtype: str, name: str) -> None:
        """Write a Transformers folder as an unquantized GGUF file, of one of the `UNQUANTIZED` types."""
        _insist(self._convert(model, file, "--outtype", dtype.lower(), f"--model-name={name}"), _CONVERTER)

    def quantize(self, source: Path, file: Path, kind: str, metadata: Mapping[str, bool | int]) -> None:
        """Quantize `source` to the type `kind`, and override these values in its metadata."""
        options = []
        for key, value in metadata.items():
            options += ["--override-kv", f"{key}={type(value).__name__}:{str(value).lower()}"]
        _insist(_run([self.quantizer, *options, source, file, kind]), _QUANTIZER)


def _folders(text: str) -> list[Path]:
    return [Path(part).expanduser().absolute() for part in text.split(os.pathsep) if part]


def find_llama_cpp(folder: Path | None, with_server: bool) -> LlamaCpp:
    """Look for each tool in `folder`, then in $SHARDRUN_LLAMA_CPP, then on the PATH, or raise `UserError`."""
    if folder and not folder.is_dir():
        raise UserError(f"--llama-cpp: {folder} is not a folder. {_HOW_TO_GET}")
    named = [*([folder.absolute()] if folder else []), *_folders(os.environ.get(FOLDER_VARIABLE, ""))]
    places = [root / inner for root in named for inner in ("", "build/bin", "bin")]
    places += _folders(os.environ.get("PATH", ""))
    found = {
        name: place / name
        for name in (_CONVERTER, _QUANTIZER, _SERVER)
        for place in reversed(places)
        if os.path.isfile(place / name)  # noqa: PTH113 (it passes over a folder that may not be read)
    }
    needed = (_CONVERTER, _QUANTIZER, _SERVER) if with_server else (_CONVERTER, _QUANTIZER)
    if missing := [name for name in needed if name not in found]:
        raise UserError(
            f"--gguf needs llama.cpp's {', '.join(missing)}, which cannot be found. {_HOW_TO_GET}"
        )
    if find_spec("sentencepiece") is None:
        raise missing_extra("sentencepiece", "gguf", "llama.cpp's converter")
    return LlamaCpp(found[_CONVERTER], found[_QUANTIZER], found[_SERVER] if with_server else None)
