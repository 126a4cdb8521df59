# Written by shardrun: the job of this run, with its defaults filled in.
task: causal-lm
objective:
  name: dpo
  beta: 0.1
  loss: sigmoid
  label_smoothing: 0.0
  sft_weight: 0.0
output: /STORED/dpo
name: dpo
model:
  name: /STORED/sft/final
  revision: null
  quantization: none
  chat_template: null
  template_args: {}
  add_tokens: []
  freeze: []
  trust_remote_code: false
  config: {}
  legacy: false
lora:
  r: 16
  alpha: 32.0
  dropout: 0.0
  targets: all-linear
  variant: plain
  expert_rank: auto
  bias: none
  modules_to_save: []
data:
  train:
  - path: /STORED/pairs.jsonl
    subset: null
    split: null
    revision: null
    columns: {}
    encoding: null
    header: null
    weight: 1.0
  eval: []
  test: []
  eval_size: 2
  columns: {}
  encoding: null
  header: auto
  system: null
  train_on: replies
  max_length: auto
  max_samples: null
  shuffle: true
  seed: 0
  labels: []
  problem: auto
  stratify: auto
  word_split: auto
  source_language: null
  target_language: null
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
  min_learning_rate: 0.0
  decay_ratio: 0.1
  decay_steps: null
  warmup_ratio: 0.03
  warmup_steps: null
  max_grad_norm: 1.0
  seed: 42
  class_weights: null
  length_curriculum: null
eval:
  every: auto
  hooks: []
  allow_code_execution: false
  best: null
  greater_is_better: null
  patience: null
  max_new_tokens: 128
  num_beams: 1
checkpoint:
  every: 15m
  keep: 1
  accept_corrections: false
execution:
  backend: auto
  processes_per_node: auto
  nodes: auto
  offload: auto
  shard_group: auto
  context_parallel: auto
  precision: fp32
  tf32: auto
  attention: auto
  kernels: auto
  gradient_checkpointing: auto
  activation_offload: auto
  tile_tokens: auto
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
