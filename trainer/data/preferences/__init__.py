"""Reads rows that compare replies, for the preference objectives and reward models.

`ranked` reads a prompt with several replies, and `unpaired` reads one reply that is marked good or bad. Both hand each
reply to the causal-lm readers as a row of its own, so every chat format works here too. `encoders` tokenizes them.
"""
