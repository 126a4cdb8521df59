# A reward model. Afterwards: shardrun predict RUN "How tall is it?" --pair "41 metres."
task: reward-model
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: data/lighthouse-pairs.jsonl
  eval_size: 4
train:
  global_batch_size: 5
  epochs: 2
