"""What the server that forks test ranks imports once."""

import gc
from importlib import import_module

gc.disable()
for _name in (
    "shardrun.trainer.rank",
    "shardrun.trainer.backends.fsdp",
    "shardrun.trainer.backends.zero",
    "shardrun.trainer.model.adapters",
    "shardrun.trainer.model.attention",
    "shardrun.trainer.tasks.causal_lm",
    "transformers.models.llama.modeling_llama",
    "transformers.models.auto.tokenization_auto",
    "peft.tuners.lora.bnb",
    "support.runs",
):
    import_module(_name)
gc.freeze()
gc.enable()
