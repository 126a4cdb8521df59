"""Turns a checkpoint into a folder that Transformers, PEFT and vLLM load.

`exporter` is the entry point. It merges an adapter if asked, and streams a large model a few layers at a time. `check`
and `logits` compare the result with the trained model before it gets its name, and `hub` pushes it.
"""
