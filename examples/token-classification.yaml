# Finds boats, places and days in a sentence.
task: token-classification
model:
  name: google-bert/bert-base-cased
data:
  train: data/entities.conll
  eval_size: 4
train:
  global_batch_size: 4
  epochs: 6
  learning_rate: 1e-4
