# DPO on pairs of replies. To go on from a supervised run, pass --model RUN/final.
objective: {name: dpo, beta: 0.1}
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: data/lighthouse-pairs.jsonl
  eval_size: 4
train:
  global_batch_size: 5
  epochs: 2
  learning_rate: 1e-4 # Above the default, for so few steps.
eval:
  best: reward_margin
