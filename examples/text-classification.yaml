# Routes a message to one of three queues. The labels are read from the data.
task: text-classification
model:
  name: distilbert/distilbert-base-uncased
data:
  train: data/tickets.csv
  eval_size: 6
train:
  global_batch_size: 4
  epochs: 6
  learning_rate: 1e-4
