"""Reads rows that compare replies, for the preference objectives and reward models.

`layouts` finds where a row keeps its replies. `rankings` finds which of them are preferred. `ranked` reads a
prompt with several replies, and `unpaired` one reply with a verdict. Both hand each reply to the causal-lm readers as
a row of its own, so every chat format works here too. `encoders` tokenizes the results, and `notices` warns of data
that will teach the wrong thing.
"""
