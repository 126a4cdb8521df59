# Written by shardrun: the job of this run, with its defaults filled in.
task: text-classification
output: /STORED/ratings
name: ratings
model:
  name: /STORED/bert
  revision: null
  quantization: none
  chat_template: null
  template_args: {}
  add_tokens: []
  trust_remote_code: false
  config: {}
lora: false
data:
  train:
  - path: /STORED/ratings.csv
    subset: null
    split: null
    revision: null
    columns: {}
    weight: 1.0
  eval: []
  test: []
  eval_size: 6
  columns: {}
  system: null
  train_on: replies
  max_length: auto
  max_samples: null
  shuffle: true
  seed: 0
  labels: []
  prefix: ''
  max_target_length: 256
  stride: null
train:
  global_batch_size: 4
  epochs: 1.0
  max_steps: 4
  learning_rate: 0.01
  optimizer: adamw
  betas:
  - 0.9
  - 0.999
  weight_decay: 0.0
  schedule: cosine
  warmup_ratio: 0.03
  warmup_steps: null
  max_grad_norm: 1.0
  seed: 42
  length_curriculum: null
eval:
  every: auto
  hooks: []
  allow_code_execution: false
  best: null
  greater_is_better: null
  max_new_tokens: 128
  num_beams: 1
checkpoint:
  every: 15m
  keep: 1
execution:
  backend: auto
  processes_per_node: auto
  nodes: auto
  offload: auto
  precision: fp32
  tf32: auto
  attention: auto
  gradient_checkpointing: auto
  micro_batch_tokens: auto
  share_prefix: auto
  compile: false
  data_workers: auto
  memory_limit: null
  host_memory_limit: null
  deepspeed_config: null
  hang_timeout: 10m
slurm:
  partition: null
  account: null
  qos: null
  constraint: null
  time: null
  gpus: null
  warning: auto
  container: null
  setup: []
  sbatch: {}
export:
  merge: false
  hub: null
  private: true
report_to: []
