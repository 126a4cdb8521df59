# KTO on single replies, each marked good or bad.
objective: kto
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: data/lighthouse-votes.jsonl
  eval_size: 4
train:
  global_batch_size: 5
  epochs: 2
  learning_rate: 1e-4 # Above the default, for so few steps.
