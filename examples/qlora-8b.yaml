# An 8B model on one 24 GB card: 4-bit frozen weights under LoRA. Needs the `quantization` extra.
#   shardrun plan examples/qlora-8b.yaml --hardware a10g
model:
  name: meta-llama/Llama-3.1-8B-Instruct
  quantization: 4bit
lora: true
data:
  train: data/lighthouse.jsonl  # Put your own data here, or pass --data.
  max_length: 4096
train:
  global_batch_size: 16
  epochs: 2
  learning_rate: 2e-4
