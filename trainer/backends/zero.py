"""DeepSpeed's ZeRO stages 1 to 3, with or without offload."""

import logging
import math
import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import deepspeed
import torch
from accelerate import Accelerator, DeepSpeedPlugin
from deepspeed import utils as fragments
from deepspeed.ops.adam import DeepSpeedCPUAdam
from deepspeed.ops.op_builder.all_ops import ALL_OPS
from torch import Tensor, nn
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from shardrun.trainer.backends.base import WEIGHT, Backend
from shardrun.trainer.backends.build_locks import compiling
from shardrun.trainer.backends.optimizers import build_optimizer
from shardrun.trainer.backends.pinning import may_pin
from shardrun.trainer.backends.shards import FullTensor, Shard
from shardrun.trainer.config.deepspeed_file import completed_config, launched_config
from shardrun.trainer.config.job import Job
from shardrun.trainer.config.plan import Plan
from shardrun.trainer.distributed.joining import lengthen_timeouts
from shardrun.trainer.distributed.ranks import Ranks
from shardrun.trainer.model.recompute.tiling import tiled_modules
from shardrun.trainer.util.errors import UserError

_MOMENTS = ("exp_avg", "exp_avg_sq")
_NO_MODULE = -1

log = logging.getLogger(__name__)


class Zero(Backend):
    """Trains through a DeepSpeed engine, with an optimizer that is built here and never replaced.

    Of the three stages, only stage 3 `shards_weights`.
    """

    # Stage 1 reduces only in the last pass, but DeepSpeed cannot be told to drop a half-done step.
    in_lockstep = True

    def __init__(self, job: Job, plan: Plan, ranks: Ranks, model: Any) -> None:
        super().__init__(job, plan, ranks, model)
        self._moments = _MOMENTS if job.optimizer_traits.state_bytes else ()

    def prepare(self, blocks: Iterable[nn.Module]) -> None:
        with compiling(ALL_OPS):
            self._start_engine(blocks)

    def _start_engine(self, blocks: Iterable[nn.Module]) -> None:
        if self.precision == "fp16" and not deepspeed.get_accelerator().is_fp16_supported():
            raise UserError("DeepSpeed has no fp16 on this device. Set execution.precision to bf16 or fp32.")
        config = completed_config(launched_config(os.environ), self.job, self._plan)
        on_cpu = self.ranks.device.type == "cpu"
        # CPU ranks avoid compiling DeepSpeed's CPU Adam, unless the config asks for it.
        cpu_adam = self._plan.offload != "none" and config.get("zero_force_ds_cpu_optimizer", not on_cpu)
        # If true, this makes Accelerate replace any offloaded optimizer, SGD too, by DeepSpeed's CPU Adam.
        config["zero_force_ds_cpu_optimizer"] = False
        if not may_pin(self._plan):
            for key in ("offload_optimizer", "offload_param"):
                config["zero_optimization"].get(key, {})["pin_memory"] = False
        deepspeed.init_distributed(auto_mpi_discovery=False)
        if self.shards_weights:
            # Ranks run unequally many tiles, so a tiled module's weights must be gathered once for all of them.
            for module in tiled_modules(self.model):
                fragments.set_z3_leaf_module(module, True)
        exact = self._place(blocks, config)
        self._parameters = self._trained()
        optimizer = self._optimizer(cpu_adam)
        # `config` already holds the Accelerate file's DeepSpeed settings, which Accelerate would see as a conflict.
        os.environ.pop("ACCELERATE_CONFIG_DS_FIELDS", None)
        accelerator = Accelerator(
            mixed_precision=self.precision.replace("fp32", "no"),
            deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=config, zero3_init_flag=False),
        )
        self.ranks.barrier()  # The groups that DeepSpeed is about to make and use wait only ten minutes at first.
        self.wrapped, _ = accelerator.prepare(self.wrapped, optimizer)
        lengthen_timeouts()
        if not isinstance(self.wrapped, deepspeed.DeepSpeedEngine):
            raise RuntimeError(f"Accelerate did not set up DeepSpeed, but {accelerator.distributed_type}.")
        # Accelerate told transformers of stage 3, which would make the export's loading a collective.
        unset_hf_deepspeed_config()
        self._inner = self.wrapped.optimizer.optimizer
        if self._inner is not optimizer:
            raise UserError(
                f"DeepSpeed replaced train.optimizer={self.job.train.optimizer} by {type(self._inner).__name__}. "
                "Drop execution.deepspeed_config, or set execution.backend=fsdp."
            )
        if self._moments and not self.shards_weights:
            self._create_moments()
        for name, values in exact.items():
            self.write(name, WEIGHT, FullTensor.of(values))

    def _optimizer(self, cpu_adam: bool) -> torch.optim.Optimizer:
        """The job's optimizer. With `cpu_adam`, AdamW runs on DeepSpeed's CPU kernel if that compiles."""
        optimizer = build_optimizer(self.job, self._parameters, self.shapes)
        if not cpu_adam or not isinstance(optimizer, torch.optim.AdamW):
            return optimizer
        keys = ("params", "lr", "betas", "eps", "weight_decay")
        groups = [{key: group[key] for key in keys} for group in optimizer.param_groups]
        try:
            return DeepSpeedCPUAdam(groups, betas=self.job.train.betas, adamw_mode=True)
        except RuntimeError as error:
            log.warning(
                "DeepSpeed's CPU Adam does not build, so torch's AdamW is used: %s", error.__cause__ or error
            )
            return optimizer

    def _place(self, blocks: Iterable[nn.Module], config: dict[str, Any]) -> dict[str, Tensor]:
        """Casts the trained weights to the compute dtype and, at stage 3, partitions each block.

        Returns the adapters' fp32 values, which the caller must write back: DeepSpeed makes its fp32 master
        weights from the rounded ones.
        """
        exact = {}
        paths = {module: path for path, module in self.model.named_modules()}
        for block in blocks:
            for name, parameter in block.named_parameters(paths[block]):
                if parameter.requires_grad and parameter.dtype != self.dtype:
                    if self.job.lora:
                        exact[name] = parameter.data.cpu()
                    parameter.data = parameter.data.to(self.dtype)
            if self.shards_weights:
                deepspeed.zero.Init(module=block, config_dict_or_path=config, dtype=self.dtype)
        return exact

    def _create_moments(self) -> None:
        # Stages 1 and 2 link moments to parameters once, when only the first group has any.
        for group in self._inner.param_groups:
            for flat in group["params"]:
                self._inner.state[flat] = {key: torch.zeros_like(flat) for key in self._moments}
        self.reset_optimizer(0)

    def gathered(self, block: nn.Module, parameters: list[nn.Parameter]) -> AbstractContextManager[Any]:
        return deepspeed.zero.GatheredParameters(parameters)

    @contextmanager
    def keeping_gathered(self) -> Iterator[None]:
        # Stage 3 frees a weight after a module's pass, even inside `GatheredParameters`, unless another module uses it.
        parameters: list[Any] = list(self.model.parameters()) if self.shards_weights else []
        for parameter in parameters:
            parameter.ds_active_sub_modules.add(_NO_MODULE)
        yield
        for parameter in parameters:
            parameter.ds_active_sub_modules.discard(_NO_MODULE)
        if self.shards_weights:
            self.wrapped.empty_partition_cache()

    def _autocast(self) -> AbstractContextManager[Any]:
        return nullcontext()  # The weights themselves are in the compute dtype.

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

    def _elements(self, name: str) -> range:
        """The elements of a parameter whose fp32 values and optimizer state this rank holds."""
        parameter: Any = self._parameters[name]
        if self.shards_weights:
            size = parameter.ds_tensor.ds_numel  # The same on every rank: the last shards are padded.
            return range(self.shapes[name].numel())[self.ranks.rank * size :][:size]
        # At stages 1 and 2, DeepSpeed's public getters all gather the full tensor.
        if (fragment := parameter._hp_mapping) is None:
            return range(0)
        address = fragment.lp_fragment_address
        return range(address.start, address.start + address.numel)

    def _held(self, name: str, key: str) -> Tensor:
        """Returns this rank's elements of a tensor. At stage 3 they are on the device, so offloaded ones are copied."""
        parameter: Any = self._parameters[name]
        if not self.shards_weights:
            held = parameter._hp_mapping.get_hp_fragment(None if key == WEIGHT else key)
        elif key == WEIGHT:
            held = fragments.safe_get_local_fp32_param(parameter)
        else:
            held = fragments.safe_get_local_optimizer_state(parameter, key)
        return held.detach()[: len(self._elements(name))]

    def shard(self, name: str, key: str) -> Shard:
        shape = tuple(self.shapes[name])
        return Shard(shape, torch.float32, self._elements(name), partial(self._held, name, key))

    def write(self, name: str, key: str, values: FullTensor) -> None:
        parameter: Any = self._parameters[name]
        mine = values.read(self._elements(name))
        if self.shards_weights:
            padded = nn.functional.pad(mine, (0, parameter.ds_tensor.ds_numel - len(mine)))
            if key == WEIGHT:
                fragments.safe_set_local_fp32_param(parameter, padded)
            else:
                fragments.safe_set_local_optimizer_state(parameter, padded, key)
        elif len(mine):
            self._held(name, key).copy_(mine)

    def use_written_weights(self) -> None:
        if not self.shards_weights:
            self.wrapped.optimizer.update_lp_params()
            return
        self.wrapped.empty_partition_cache()  # Small weights stay gathered between passes.
        parameter: Any
        for parameter in self._parameters.values():
            parameter.ds_tensor.data.copy_(fragments.safe_get_local_fp32_param(parameter))

    def reset_optimizer(self, updates: int) -> None:
        self.updates = updates
        if not self._moments:
            return
        for flat, state in self._inner.state.items():
            for key in self._moments:
                state[key].zero_()  # In place: DeepSpeed holds views of the moments.
            in_tensor = isinstance(self._inner, torch.optim.AdamW)
            state["step"] = torch.tensor(float(updates), device=flat.device) if in_tensor else updates

    @property
    def loss_scale(self) -> float:
        return float(self.wrapped.optimizer.loss_scaler.cur_scale) if self.precision == "fp16" else 1.0

    def set_loss_scale(self, scale: float) -> None:
        if self.precision == "fp16":
            self.wrapped.optimizer.loss_scaler.cur_scale = scale


BACKEND = Zero
