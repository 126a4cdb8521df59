# Every weight of a 70B model, on four nodes of a Slurm cluster. It requeues itself until it is done.
#   shardrun plan examples/slurm-70b.yaml --hardware 4x8xh100-80gb
#   shardrun submit examples/slurm-70b.yaml slurm.partition=gpu
model:
  name: meta-llama/Meta-Llama-3-70B-Instruct
lora: false
data:
  train: data/lighthouse.jsonl  # Put your own data here, or pass --data.
  max_length: 4096
train:
  global_batch_size: 256
  epochs: 1
  learning_rate: 5e-6
checkpoint:
  every: 1h
  keep: 1
slurm:
  partition:  # Blank: the cluster's default.
  account:
  gpus: 32
  time: 4:00:00
