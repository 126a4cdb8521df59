# What scripts/quickstart runs: a few made-up facts, learned in a minute or two on a CPU.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: data/lighthouse.jsonl
  eval_size: 4
train:
  global_batch_size: 5
  epochs: 8
  learning_rate: 1e-3
eval:
  every: 8
