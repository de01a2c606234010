imports: []
train:
  save_dir: /tmp/format_1/pretrained/run
  init_model_path: null
  missing_parameters: fail
  start_pass: 0
  num_passes: 2
  max_steps: 2
  val_every_steps: null
  seed: 0
  micro_batch_size: null
  freeze: []
  device: auto
  precision: fp32
  compile: auto
  cuda_graph: false
  threads: null
  deterministic: false
  strategy: ddp
  activation_checkpointing: false
  sync_batch_norm: false
  on_nan: stop
model:
  type: huggingface
  name: tiny
  trust_remote_code: false
task:
  type: classification
  loss: null
  metrics: null
optimizer:
  type: sgd
  lr: 0.1
  schedule:
    type: constant
    warmup_steps: 0
  clip_norm: null
  groups: []
  momentum: 0.0
  weight_decay: 0.0
  nesterov: false
data:
  train:
    type: table
    path: /tmp/format_1/pretrained/reviews.csv
    target: label
    features: null
    columns: null
    keep: null
    separator: null
    decimal: null
    day_first: null
    label_case: null
    encoding: utf-8
  val: null
  val_fraction: 0.2
  test: null
  batch_size: 8
  shuffle: true
  drop_last: false
  workers: auto
  ops:
  - type: tokenize
    training_only: false
    column: text
    tokenizer: tiny
    max_length: 128
  callbacks: {}
hooks:
  logger:
    type: logger
    priority: null
    every_steps: 50
  progress:
    type: progress
    priority: null
    every_seconds: 30
  checkpoint:
    type: checkpoint
    priority: null
    every_passes: null
    every_steps: null
    every_minutes: 10
    keep_last: null
    monitor: val/loss
    mode: null
sweep: null
