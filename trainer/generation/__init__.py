"""Turns prompts into text, for evaluation and `shardrun predict`."""
