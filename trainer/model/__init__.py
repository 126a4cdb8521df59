"""Builds and loads the model that a `spec.ModelSpec` describes. Nothing here knows a task.

`loading` memory-maps the pretrained weights on the CPU, through `stored_weights` and `stored_formats` where they
are quantized or must be stacked, and adds `lora` adapters to the `lora_targets`; `skeleton` builds the same
module tree on the meta device. `placement` moves the model to the device a block at a time, with
`quantization`, and `weight_check` confirms that sharding has not changed it. `fused_lora` and `fused_modules`
are the modules that run fused kernels, and `activation_checkpointing` trades time for memory. `forward` runs
the loaded model.

A model's special parts are found by what they are, not by its family's name: `towers` has those of a multimodal
checkpoint, `recurrent` those of a hybrid, `mixtures` a mixture's, and `projections` the layers to adapt. `experts`
runs a mixture, with `expert_lora`, `grouped_product`, `quantized_stack` and `expert_load`. `config_values` reads keys
that differ by family or by layer, and `description` puts the result into words for the plan.
"""
