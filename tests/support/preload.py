"""What the server that forks test ranks imports and works out once."""

import gc
from importlib import import_module

gc.disable()
for _name in (
    "shardrun.trainer.engine.rank",
    "shardrun.trainer.backends.fsdp",
    "shardrun.trainer.backends.zero",
    "shardrun.trainer.model.adapters.lora",
    "shardrun.trainer.model.kernels.attention",
    "shardrun.trainer.tasks.causal_lm",
    "shardrun.trainer.tasks.reward_model",
    "transformers.models.llama.modeling_llama",
    "transformers.models.auto.tokenization_auto",
    "peft.tuners.lora.bnb",
    "support.runs",
):
    import_module(_name)
# The libraries keep both for the life of the process, and each would cost every rank up to a second.
import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("llama")
if not import_module(
    "torch"
).cuda.is_available():  # There the probe would start CUDA, which no fork survives.
    getattr(import_module("deepspeed.ops"), "__compatible_ops__", None)
gc.freeze()
gc.enable()
