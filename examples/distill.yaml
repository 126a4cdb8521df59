# Distillation from a larger model with the same tokenizer, together with the labels themselves.
objective:
  name: distill
  teacher: HuggingFaceTB/SmolLM2-360M-Instruct
  sft_weight: 0.5
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: data/lighthouse.jsonl
  eval_size: 4
train:
  global_batch_size: 5
  epochs: 2
