# Every weight of an 8B model, on one node. The planner picks how to shard it.
#   shardrun plan examples/full-8b.yaml --hardware 8xa100-80gb
model:
  name: meta-llama/Llama-3.1-8B-Instruct
lora: false
data:
  train: data/lighthouse.jsonl  # Put your own data here, or pass --data.
  max_length: 8192
train:
  global_batch_size: 128
  epochs: 2
  learning_rate: 1e-5
checkpoint:
  every: 30m
