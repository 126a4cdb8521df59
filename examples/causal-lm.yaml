# A chat model with LoRA, scored on the replies that it generates. The best step becomes final/.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
lora: {r: 8, alpha: 16}
data:
  train: data/lighthouse.jsonl
  eval_size: 4
train:
  global_batch_size: 5
  epochs: 6
  learning_rate: 1e-3
eval:
  hooks: [rouge]
  best: loss
  max_new_tokens: 32
