"""LoRA: a new adapter, or one that is continued."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from peft import LoraConfig, get_peft_model, set_peft_model_state_dict
from peft.tuners import lora
from safetensors.torch import load_file
from torch import nn

from shardrun.trainer.config.errors import UserError
from shardrun.trainer.config.job import Lora

if TYPE_CHECKING:
    from shardrun.trainer.tasks.base import Task


class _AdaptedProduct(torch.autograd.Function):
    """`x Wᵀ + scale (x Aᵀ) Bᵀ` with both sums done inside the matrix products.

    Left to autograd, the same result takes four more passes over tensors the size of the output.
    """

    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None,
        down: torch.Tensor, up: torch.Tensor, scale: float,
    ) -> torch.Tensor:  # fmt: skip
        rows = x.reshape(-1, x.shape[-1]).to(weight.dtype)
        narrow = (rows @ down.to(weight.dtype).T).mul_(scale)
        result = rows.new_empty(*x.shape[:-1], weight.shape[0])
        flat = torch.mm(rows, weight.T, out=result.view(-1, weight.shape[0]))
        flat.addmm_(narrow, up.to(weight.dtype).T)
        # The parameters themselves, not views or casts: sharding frees them and gathers them again.
        ctx.save_for_backward(rows, narrow, weight, down, up)
        ctx.scale, ctx.shape = scale, x.shape
        return result if bias is None else result.add_(bias)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        rows, narrow, weight, down, up = ctx.saved_tensors
        gradient = gradient.reshape(-1, gradient.shape[-1])
        to_narrow = (gradient @ up.to(rows.dtype)).mul_(ctx.scale)
        to_x = None
        if ctx.needs_input_grad[0]:
            to_x = (gradient @ weight).addmm_(to_narrow, down.to(rows.dtype)).view(ctx.shape)
        return to_x, None, None, to_narrow.T @ rows, gradient.T @ narrow, None


class FusedLinear(lora.Linear):
    """PEFT's layer, with a faster forward pass for plain LoRA on a frozen, unquantized matrix."""

    def forward(self, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        base, (name, *others) = self.base_layer, self.active_adapters
        special = others or self.merged or self.disable_adapters or self.lora_variant or self.lora_bias[name]
        dropping = self.training and isinstance(self.lora_dropout[name], nn.Dropout)
        if special or dropping or type(base) is not nn.Linear:
            return super().forward(x, *args, **kwargs)
        bias = base.bias
        if bias is not None and bias.requires_grad:
            return super().forward(x, *args, **kwargs)
        down, up = self.lora_A[name].weight, self.lora_B[name].weight
        return _AdaptedProduct.apply(x, base.weight, bias, down, up, self.scaling[name])


def _embedding_names(model: Any) -> list[str]:
    """The input embedding, and the output head where it is a matrix of its own."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    wanted = [embedding] if head is None or head.weight is embedding.weight else [embedding, head]
    return [name for name, module in model.named_modules() if any(module is other for other in wanted)]


def _new_config(model: Any, task: Task, settings: Lora, new_modules: Sequence[str]) -> LoraConfig:
    names = [name for name, _ in model.named_modules()]
    targets = [settings.targets] if isinstance(settings.targets, str) else settings.targets
    targets = [] if targets == ["all-linear"] else targets
    for key, wanted in (("lora.targets", targets), ("lora.modules_to_save", settings.modules_to_save)):
        for target in wanted:
            if not any(name == target or name.endswith(f".{target}") for name in names):
                weighted = (name for name, module in model.named_modules() if hasattr(module, "weight"))
                known = ", ".join(sorted({name.rpartition(".")[2] for name in weighted}))
                raise UserError(f"{key}: this model has no module {target!r}. It has: {known}.")
    # A task's head is small, and is trained in full.
    heads = [
        name
        for name, part in model.named_children()
        if part is not model.base_model and list(part.parameters())
    ]
    heads = [] if task.generates else heads
    saved = [
        *settings.modules_to_save,
        *heads,
        *(name for name in new_modules if name.split(".")[0] not in heads),
    ]
    embeddings_saved = any(name.rpartition(".")[2] in saved for name in _embedding_names(model))
    return LoraConfig(
        task_type=task.peft_type,
        r=settings.r,
        lora_alpha=settings.alpha,
        lora_dropout=settings.dropout,
        target_modules=targets or "all-linear",
        bias=settings.bias,
        modules_to_save=list(dict.fromkeys(saved)) or None,
        ensure_weight_tying=embeddings_saved and len(_embedding_names(model)) == 1,
    )


def _continued_config(task: Task) -> LoraConfig:
    saved = task.files.adapter_config()
    if saved.get("peft_type") != "LORA":
        raise UserError(
            f"{task.job.model.name} is not a LoRA adapter. Merge it into its model, and give that."
        )
    if task.job.lora is None:
        raise UserError(
            f"{task.job.model.name} is an adapter, but lora is off. Set lora=true to continue it, "
            "or merge it first with `shardrun export RUN --merge`."
        )
    for key, saved_key in (("r", "r"), ("alpha", "lora_alpha")):
        if getattr(task.job.lora, key) not in (getattr(Lora(), key), saved[saved_key]):
            raise UserError(
                f"lora.{key} differs from the {saved[saved_key]} of the adapter in model.name. Remove lora.{key}."
            )
    config = LoraConfig.from_pretrained(str(task.files.adapter))
    config.inference_mode = False
    return config


def add_adapter(model: Any, task: Task, token_ids: Sequence[int], new_modules: Sequence[str]) -> Any:
    """`token_ids` are embedding rows to train, and `new_modules` have no pretrained weights."""
    if task.files.adapter:
        config = _continued_config(task)
    else:
        assert task.job.lora is not None
        config = _new_config(model, task, task.job.lora, new_modules)
        saved = config.modules_to_save or []
        rest = [name for name in _embedding_names(model) if name.rpartition(".")[2] not in saved]
        if token_ids and rest:
            config.trainable_token_indices = {name: list(token_ids) for name in rest}
    config._register_custom_module({nn.Linear: FusedLinear})
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # PEFT announces each default that it corrects.
        adapted = get_peft_model(model, config)
    config.base_model_name_or_path, config.revision = task.files.name, task.files.revision
    return adapted


def load_adapter_weights(model: Any, task: Task) -> None:
    assert task.files.adapter is not None
    file = task.files.adapter / "adapter_model.safetensors"
    if not file.exists():
        raise UserError(f"{file} is missing. Save the adapter as safetensors.")
    set_peft_model_state_dict(model, load_file(file))
