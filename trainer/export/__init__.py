"""Turns a checkpoint into a folder that Transformers, PEFT and vLLM load.

Start at `exporter`. An export is written as a draft, and is renamed only after it is checked against the trained model.
"""
