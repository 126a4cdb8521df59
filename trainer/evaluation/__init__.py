"""Scores a model, during training and afterwards.

`scores.score_split` is the entry point. It takes the objective's loss through `runner`, which spreads the work
over the ranks, and asks the task's `predictor.Predictor` for predictions, which come from `generation` in the
tasks that generate text. The predictions feed `metrics`, `text_overlap` and the job's `hooks`. Among the hooks,
`code_scores` runs programs in a `sandbox`. `tool_calls` judges every assistant turn. `base_answers` keeps a few of the
untrained model's answers. `timing` says when a run evaluates and which evaluation is its best.
"""
