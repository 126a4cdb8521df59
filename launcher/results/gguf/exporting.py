"""The steps of a GGUF export: merge, convert, quantize, check, and write the Modelfile and the card."""

import re
import shlex
import shutil
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from shardrun.launcher.results.gguf.cases import Case, choose_cases, trained_log_probs
from shardrun.launcher.results.gguf.check import check_agreement, measure_cost
from shardrun.launcher.results.gguf.llama_cpp import UNQUANTIZED, LlamaCpp
from shardrun.launcher.results.gguf.modelfile import modelfile
from shardrun.launcher.results.gguf.server import running_server, server_options
from shardrun.launcher.results.gguf.template_defaults import fix_arguments
from shardrun.trainer.config.job import Job
from shardrun.trainer.config.model_files import weight_files
from shardrun.trainer.data.chat.template import ChatTemplate, template_source
from shardrun.trainer.data.tokenizer import Tokenizer
from shardrun.trainer.export.model_card import model_card
from shardrun.trainer.export.sharing import LINEAGE_FILE
from shardrun.trainer.model.spec import ModelSpec
from shardrun.trainer.resolving.spec import model_spec
from shardrun.trainer.run.disk import free_bytes
from shardrun.trainer.run.files import read_json, write_json, write_text
from shardrun.trainer.run.ownership import print_note
from shardrun.trainer.util.errors import UserError
from shardrun.trainer.util.file_names import TRAINING_CONFIG
from shardrun.trainer.util.units import format_size

CHECK_FILE = "check.json"
QUICK_MERGE_BYTES = 2**30
"""Above this size, a quick pass without weights first checks that the converter supports the model."""
_NOTABLE_DIVERGENCE = 0.05
_SPARE_TOKENS = 256
_MARK = "Zq7date"


def _defaults_to_pin(template: ChatTemplate, source: str) -> dict[str, Any]:
    """Return the template's own defaults for the variables that llama-server would otherwise set itself."""
    question = [{"role": "user", "content": "Hello"}]
    plain, pinned = template.prompt(question), dict[str, Any]()

    def prompt_with(name: str, value: Any) -> str:
        return template.with_arguments({name: value}).prompt(question)

    if prompt_with("enable_thinking", True) != plain == prompt_with("enable_thinking", False):
        pinned["enable_thinking"] = False
    before, marked, after = prompt_with("date_string", _MARK).partition(_MARK)
    if marked and "strftime_now" not in source and plain.startswith(before) and plain.endswith(after):
        pinned["date_string"] = plain[len(before) : len(plain) - len(after)]
    return pinned


def template_arguments(job: Job, tokenizer: Tokenizer) -> dict[str, Any]:
    """Return the template variables that llama-server needs in order to render the same prompts as training."""
    if tokenizer.template is None:
        return {}
    return _defaults_to_pin(tokenizer.template, template_source(tokenizer.hf)) | job.model.template_args


def token_metadata(tokenizer: Tokenizer, cases: Sequence[Case]) -> dict[str, bool | int]:
    """Return the BOS, EOS and end-of-turn metadata that matches training.

    The converter would take it from the tokenizer's settings, which a chat template bypasses.
    """
    case = next((case for case in cases if case.chat), cases[0])
    values: dict[str, bool | int] = {
        "add_bos_token": bool(tokenizer.leading_ids) and case.ids[0] == tokenizer.hf.bos_token_id,
        "add_eos_token": False,
    }
    turn_ends = [token for token in tokenizer.stop_ids if token != tokenizer.hf.eos_token_id]
    values |= dict(zip(("eot_token_id", "eom_token_id"), turn_ends, strict=False))
    return {f"tokenizer.ggml.{key}": value for key, value in values.items()}


def _weight_bytes(folder: Path) -> int:
    return sum((folder / name).stat().st_size for name in weight_files(folder))


def _system_prompt(job: Job, cases: Sequence[Case]) -> str | None:
    """Return `data.system`, or else the system prompt that all the chats share, if there are several chats."""
    firsts = [case.chat.messages[0] for case in cases if case.chat]
    prompts = {first["content"] if first["role"] == "system" else None for first in firsts}
    return job.data.system or (prompts.pop() if len(prompts) == 1 and len(firsts) > 1 else None)


@dataclass(frozen=True)
class GgufExport:
    """One export of a job's model as a GGUF file of the type `kind`. It is checked if `tools` has a server."""

    job: Job
    kind: str
    tools: LlamaCpp

    @property
    def file_name(self) -> str:
        name = re.sub(r"[^\w.-]+", "-", self.job.name, flags=re.ASCII).strip(".-")[:100]
        return f"{name or 'model'}-{self.kind}.gguf"

    def write(self, folder: Path, write_merged: Callable[[Path], None]) -> None:
        """Fill an empty draft folder. `write_merged` exports the full model to the empty folder that it is given."""
        spec, scratch, file = model_spec(self.job), folder / "scratch", folder / self.file_name
        merged, unquantized = scratch / "merged", scratch / "unquantized.gguf"
        merged.mkdir(parents=True)
        if _weight_bytes(spec.files.folder) > QUICK_MERGE_BYTES:
            self.tools.check_supports(spec.files.folder, scratch)
        cases = choose_cases(self.job, spec)
        print_note("Writing the full model")
        write_merged(merged)
        fix_arguments(merged, template_arguments(self.job, spec.tokenizer))
        self._convert(merged, unquantized)
        trained = trained_log_probs(merged, self.job, spec, cases) if self.tools.server else None
        for name in (TRAINING_CONFIG, "metrics.json", LINEAGE_FILE):
            if (merged / name).exists():
                (merged / name).rename(folder / name)
        shutil.rmtree(merged)
        print_note(f"Writing {self.kind} with llama.cpp's quantizer")
        metadata = token_metadata(spec.tokenizer, cases)
        self.tools.quantize(unquantized, file, self.kind, metadata)
        shutil.rmtree(scratch)
        options = server_options(template_arguments(self.job, spec.tokenizer))
        verdict = self._check(file, options, spec.tokenizer, cases, trained)
        self._write_modelfile(folder, spec.tokenizer, cases, bool(metadata["tokenizer.ggml.add_bos_token"]))
        command = shlex.join(["llama-server", "--model", file.name, *options])
        self._write_card(folder, spec, {"kind": self.kind, "command": command, "verdict": verdict})
        print_note(f"{verdict}\nIn the export's folder, serve it with: {command}")

    def _convert(self, merged: Path, file: Path) -> None:
        dtype = {"float32": "F32", "float16": "F16"}.get(
            read_json(merged / "config.json").get("dtype", ""), "BF16"
        )
        dtype = self.kind if self.kind in UNQUANTIZED else dtype
        needed = _weight_bytes(merged) * (2 if self.kind == "F32" else 1)
        if needed > (free := free_bytes(merged)):
            raise UserError(
                f"Converting takes another {format_size(needed)}, and the disk has {format_size(free)} free. "
                "Free some space, or give --out another folder."
            )
        print_note("Converting it with llama.cpp's converter")
        self.tools.convert(merged, file, dtype, self.job.name)

    def _check(
        self, file: Path, options: list[str], tokenizer: Tokenizer, cases: list[Case],
        trained: list[torch.Tensor] | None,
    ) -> str:  # fmt: skip
        """Check the file, write the findings to `check.json`, and return a summary of them."""
        if self.tools.server is None:
            return "The file was not checked against the trained model."
        print_note("Checking it through llama-server")
        context = max(len(case.ids) + len(case.reply) for case in cases) + _SPARE_TOKENS
        with running_server(self.tools.server, file, options, context) as server:
            check_agreement(server, cases, tokenizer)
            cost = measure_cost(server, cases, trained, tokenizer) if trained else None
        write_json(
            file.with_name(CHECK_FILE),
            {"type": self.kind, "rows": len(cases), **(asdict(cost) if cost else {})},
        )
        if cost and cost.kl_divergence > _NOTABLE_DIVERGENCE:
            advice = (
                "That type loses little, so llama.cpp may compute this model differently. Update it"
                if self.kind in (*UNQUANTIZED, "Q8_0")
                else "A larger type, such as Q8_0, is closer"
            )
            print_note(f"warning: In {self.kind} the model's predictions change noticeably. {advice}.")
        rows = f"{len(cases)} row{'s' if len(cases) > 1 else ''}"
        verdict = f"Checked on {rows}: the prompts, token ids and stop tokens are training's."
        return f"{verdict}\nIn {self.kind}, {cost}." if cost else verdict

    def _write_modelfile(self, folder: Path, tokenizer: Tokenizer, cases: list[Case], adds_bos: bool) -> None:
        uses_tools = any(case.chat and case.chat.tools for case in cases)
        text, warnings = modelfile(
            self.file_name, tokenizer, _system_prompt(self.job, cases), adds_bos, uses_tools
        )
        write_text(folder / "Modelfile", text)
        for warning in warnings:
            print_note(f"warning: {warning}")

    def _write_card(self, folder: Path, spec: ModelSpec, gguf: dict[str, str]) -> None:
        metrics, scores = read_json(folder / "metrics.json"), dict[str, dict[str, float]]()
        step = metrics.pop("step")
        for key, value in metrics.items():
            split, _, name = key.partition("_")
            scores.setdefault(split, {})[name] = value
        write_text(folder / "README.md", model_card(self.job, spec, folder, step, scores, gguf))
