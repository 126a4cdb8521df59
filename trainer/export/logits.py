"""Compares an export with the trained model by their logits on a short example.

The models compute in fp32 on the CPU, a layer at a time, so that only their weights differ. Fine-tuning changes the
logits little, so an error is also measured against the change from the base model.
"""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from shardrun.trainer.export.check import ExportError
from shardrun.trainer.export.layer_stream import LayerStream
from shardrun.trainer.model.skeleton import base_of
from shardrun.trainer.model.spec import ModelSpec

_EXAMPLE = "The quick brown fox jumps over the lazy dog."
_MOST_TOKENS = 24
# The largest `logit_error` that rounding the weights to each dtype explains.
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.2}
FP32_NOISE = 1e-5
"""The largest `logit_error` that summing in a different order explains in fp32."""
# With fewer logits than this, noise often points against the change by chance, and looks like a lost change.
_FEWEST_LOGITS = 8


def example_logits(model: Any, stream: LayerStream, spec: ModelSpec) -> Tensor:
    """Runs the example, with the added tokens in it. Returns (positions, logits)."""
    tokens, trained = spec.tokenizer.hf.encode(_EXAMPLE), spec.tokenizer.trained_token_ids
    ids = torch.tensor([[*[tokens[0], *trained[:4], *tokens[1:-1]][: _MOST_TOKENS - 1], tokens[-1]]])
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if spec.generates and spec.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids
    with torch.no_grad(), stream.running(model):
        output = base_of(model).eval()(**inputs)
    parts = [output[name] for name in ("logits", "start_logits", "end_logits") if name in output]
    return torch.cat([part.reshape(-1, part.shape[-1]) for part in parts]).float()


def base_logits(model: Any, stream: LayerStream, spec: ModelSpec) -> Tensor:
    """The `example_logits` of a PEFT model without its adapter."""
    trained = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Careful, disabling adapter layers with bias")
        with model.disable_adapter():
            logits = example_logits(model, stream, spec)
    for parameter, requires_grad in trained:  # PEFT has set these anew.
        parameter.requires_grad_(requires_grad)
    return logits


class Bf16Share:
    """Estimates how much of an adapter's output survives PEFT's forward pass in bf16.

    PEFT adds the adapter's output to the frozen layer's rounded output, and rounding the sum can undo a small addition.
    """

    def __init__(self) -> None:
        self._shares: list[float] = []

    def _observe(self, layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        frozen = layer.base_layer(inputs[0])
        added, narrow = output - frozen, frozen.bfloat16().float()
        if (squares := added.square().sum()) > 0:
            self._shares.append(float((((narrow + added).bfloat16() - narrow) * added).sum() / squares))

    @contextmanager
    def watching(self, model: nn.Module) -> Iterator[None]:
        """A context for one call of `example_logits`."""
        from peft.tuners import lora

        with ExitStack() as hooks:
            for module in model.modules():
                if isinstance(module, lora.Linear):
                    hooks.enter_context(module.register_forward_hook(self._observe))
            yield

    @property
    def share(self) -> float:
        """The mean over the adapted layers, or 1 if none was seen to add anything."""
        return sum(self._shares) / len(self._shares) if self._shares else 1.0


def _rms(logits: Tensor, wanted: Tensor) -> Tensor:
    """Returns the RMS of `logits` at each position, divided by the standard deviation of `wanted` if that is over 1."""
    return logits.square().mean(dim=1).sqrt() / wanted.std(dim=1, correction=0).clamp(min=1)


def logit_error(wanted: Tensor, found: Tensor) -> float:
    """Returns the median over positions of the RMS error, since rounding can send a few tokens to another expert."""
    return float(_rms(found - wanted, wanted).nan_to_num(torch.inf).median())


def check_logits(wanted: Tensor, found: Tensor, dtype: torch.dtype) -> None:
    """Raises `ExportError` if the export's logits differ from the trained model's by more than rounding explains."""
    if wanted.shape != found.shape:
        raise ExportError(f"its logits have the shape {tuple(found.shape)}, not {tuple(wanted.shape)}")
    if (error := logit_error(wanted, found)) > _TOLERANCES[dtype]:
        raise ExportError(f"its logits differ from the trained model's by {error:.2g} of their spread")


def check_change(base: Tensor, wanted: Tensor, found: Tensor) -> None:
    """Raises `ExportError` if the export's change from the base logits is under half or over 1.5 times the true change.

    The error is split into its projection onto the change and a remainder, which measures the rounding noise.
    """
    if wanted.shape[1] < _FEWEST_LOGITS or base.shape != wanted.shape:
        return
    change, error = wanted - base, found - wanted
    off = (error * change).sum(dim=1) / change.square().sum(dim=1).clamp(min=torch.finfo(torch.float32).tiny)
    noise = _rms(error - off[:, None] * change, wanted)
    if ((off.abs() - 0.5) * _rms(change, wanted) - 2 * noise).median() > FP32_NOISE:
        raise ExportError(f"its logits have {1 + off.median():.0%} of the change from the base model")
