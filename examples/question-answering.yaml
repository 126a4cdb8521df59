# Picks an answer out of a passage, or says that it has none.
task: question-answering
model:
  name: distilbert/distilbert-base-cased-distilled-squad
data:
  train: data/questions.jsonl
  eval_size: 5
train:
  global_batch_size: 4
  epochs: 3
  learning_rate: 1e-4
