"""Runs a loaded model on a micro-batch. `base.Forward` is the interface that objectives use.

`packed` runs causal models without padding or full logits, through `attention`, `separate_states`, `last_layer`
and `head`, where `packable` allows it and `packing_check` has shown that it gives the model's own result. Else
`chunked` pads and keeps that head, and `causal` is the model's own pass. `padded` runs the other tasks, and
`unpadding` speeds up their encoders. `kernels` installs the fused kernels, such as those of `liger`, that pass
`kernel_checks`.
"""
