"""Runs a loaded model on a micro-batch. `base.Forward` is the interface that objectives use.

`packed` runs a causal model without padding or full logits, if `packing_check` shows that this gives the model's own
result. Otherwise `chunked` pads but still avoids full logits, and `causal` is the model's own forward pass. `padded`
runs the other tasks.
"""
