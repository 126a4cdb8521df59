# Summaries with T5.
task: seq2seq
model:
  name: google-t5/t5-small
data:
  train: data/delays.jsonl
  eval_size: 4
  prefix: "summarize: "
train:
  global_batch_size: 4
  epochs: 6
  learning_rate: 2e-3
eval:
  hooks: [rouge]
  max_new_tokens: 32
