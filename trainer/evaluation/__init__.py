"""Scores a model, during training and afterwards.

`scores.score_split` is the entry point. It gets the loss through `runner`, which spreads the work over the ranks, and
the predictions from the task's `predictor`. Those go to the task's `metrics` and to the job's `hooks`.
"""
