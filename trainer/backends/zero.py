"""DeepSpeed's ZeRO stages 1 to 3, with or without offload."""

import math
import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import deepspeed
import torch
from accelerate import Accelerator, DeepSpeedPlugin
from deepspeed import utils as fragments
from deepspeed.ops.op_builder.all_ops import ALL_OPS
from torch import Tensor, nn
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from shardrun.trainer.backends.base import WEIGHT, Backend
from shardrun.trainer.backends.build_locks import compiling
from shardrun.trainer.config.deepspeed_file import completed_config, launched_config
from shardrun.trainer.config.errors import UserError
from shardrun.trainer.config.job import Job
from shardrun.trainer.config.plan import Plan
from shardrun.trainer.optimizers import build_optimizer
from shardrun.trainer.ranks import Ranks

_MOMENTS = ("exp_avg", "exp_avg_sq")


class Zero(Backend):
    # Stage 1 reduces only in the last pass, but DeepSpeed cannot be told to drop a half-done step.
    in_lockstep = True

    def __init__(self, job: Job, plan: Plan, ranks: Ranks, model: Any) -> None:
        super().__init__(job, plan, ranks, model)
        self._stage_3 = plan.backend == "zero3"
        self._moments = _MOMENTS if job.train.optimizer == "adamw" else ()

    def prepare(self, blocks: Iterable[nn.Module]) -> None:
        with compiling(ALL_OPS):
            self._start_engine(blocks)

    def _start_engine(self, blocks: Iterable[nn.Module]) -> None:
        if self.plan.precision == "fp16" and not deepspeed.get_accelerator().is_fp16_supported():
            raise UserError("DeepSpeed has no fp16 on this device. Set execution.precision to bf16 or fp32.")
        config = completed_config(launched_config(os.environ), self.job, self.plan)
        if self.ranks.device.type == "cpu":
            # There is nothing to pin memory for, and no faster optimizer than the one it would compile.
            config["zero_force_ds_cpu_optimizer"] = False
            for key in ("offload_optimizer", "offload_param"):
                config["zero_optimization"].get(key, {})["pin_memory"] = False
        deepspeed.init_distributed(auto_mpi_discovery=False)
        exact = self._place(blocks, config)
        self._parameters = self._trained()
        fused = self.plan.offload == "none" or self.ranks.device.type == "cpu"
        optimizer = build_optimizer(self.job, self._parameters, self.shapes, fused=fused)
        # `config` already holds what the Accelerate file said of DeepSpeed, which Accelerate would call a clash.
        os.environ.pop("ACCELERATE_CONFIG_DS_FIELDS", None)
        accelerator = Accelerator(
            mixed_precision=self.plan.precision.replace("fp32", "no"),
            deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=config, zero3_init_flag=False),
        )
        self.wrapped, _ = accelerator.prepare(self.wrapped, optimizer)
        if not isinstance(self.wrapped, deepspeed.DeepSpeedEngine):
            raise RuntimeError(f"Accelerate did not set up DeepSpeed, but {accelerator.distributed_type}.")
        # Accelerate told transformers of stage 3, which would make the export's loading a collective.
        unset_hf_deepspeed_config()
        self._inner = self.wrapped.optimizer.optimizer
        if not self._stage_3:
            self._create_moments()
        for name, values in exact.items():
            self.write(name, WEIGHT, values)

    def _place(self, blocks: Iterable[nn.Module], config: dict[str, Any]) -> dict[str, Tensor]:
        """DeepSpeed makes its fp32 weights from the rounded ones. Returns the adapters' exact values."""
        exact = {}
        paths = {module: path for path, module in self.model.named_modules()}
        for block in blocks:
            for name, parameter in block.named_parameters(paths[block]):
                if parameter.requires_grad and parameter.dtype != self.dtype:
                    if self.job.lora:
                        exact[name] = parameter.data.cpu()
                    parameter.data = parameter.data.to(self.dtype)
            if self._stage_3:
                deepspeed.zero.Init(module=block, config_dict_or_path=config, dtype=self.dtype)
        return exact

    def _create_moments(self) -> None:
        # Stages 1 and 2 link moments to parameters once, when only the first group has any.
        for group in self._inner.param_groups if self._moments else ():
            for flat in group["params"]:
                self._inner.state[flat] = {key: torch.zeros_like(flat) for key in self._moments}
        self.reset_optimizer(0)

    def _autocast(self) -> AbstractContextManager[Any]:
        return nullcontext()  # The weights themselves are in the compute type.

    def _accumulating(self, last: bool) -> AbstractContextManager[Any]:
        self.wrapped.set_gradient_accumulation_boundary(last)
        return nullcontext()

    def _backward(self, loss: Tensor) -> None:
        self.wrapped.backward(loss, scale_wrt_gas=False)

    def update(self, learning_rate: float) -> float:
        for group in self._inner.param_groups:
            group["lr"] = learning_rate
        self.wrapped.step()
        if not self.wrapped.was_step_applied():
            return math.nan
        self.updates += 1
        return float(self.wrapped.get_global_grad_norm())

    def state(self) -> Iterator[tuple[str, str]]:
        return ((name, key) for name in self._parameters for key in (WEIGHT, *self._moments))

    def read(self, name: str, key: str) -> Tensor:
        parameter = self._parameters[name]
        if key == WEIGHT:
            return fragments.safe_get_full_fp32_param(parameter)
        return fragments.safe_get_full_optimizer_state(parameter, key)

    def write(self, name: str, key: str, values: Tensor) -> None:
        parameter: Any = self._parameters[name]
        if self._stage_3:
            # The setters of whole tensors fail where the ranks do not divide the size.
            local = torch.zeros(parameter.ds_tensor.ds_numel)
            mine = values.flatten()[self.ranks.rank * len(local) :][: len(local)]
            local[: len(mine)] = mine
            if key == WEIGHT:
                fragments.safe_set_local_fp32_param(parameter, local)
            else:
                fragments.safe_set_local_optimizer_state(parameter, local, key)
        elif key == WEIGHT:
            fragments.safe_set_full_fp32_param(parameter, values)
        else:
            fragments.safe_set_full_optimizer_state(parameter, values, key)

    def reset_optimizer(self, updates: int) -> None:
        # The moments stay: weightless steps left them at zero, and DeepSpeed holds views of them.
        self.updates = updates
        for flat, state in self._inner.state.items() if self._moments else ():
            in_tensor = isinstance(self._inner, torch.optim.AdamW)
            state["step"] = torch.tensor(float(updates), device=flat.device) if in_tensor else updates

    @property
    def loss_scale(self) -> float:
        return float(self.wrapped.optimizer.loss_scaler.cur_scale) if self.plan.precision == "fp16" else 1.0

    def set_loss_scale(self, scale: float) -> None:
        if self.plan.precision == "fp16":
            self.wrapped.optimizer.loss_scaler.cur_scale = scale


BACKEND = Zero
