imports: []
train:
  save_dir: /tmp/format_1/own_loss/run
  init_model_path: null
  missing_parameters: fail
  start_pass: 0
  num_passes: 2
  max_steps: 1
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
  type: mlp
  hidden: [2]
  activation: relu
  dropout: 0.0
  batch_norm: false
task:
  type: regression
  loss:
    type: torch.nn.SmoothL1Loss
  metrics: null
optimizer:
  type: adamw
  lr: 0.001
  schedule:
    type: constant
    warmup_steps: 0
  clip_norm: null
  groups: []
  betas: [0.9, 0.999]
  eps: 1.0e-08
  weight_decay: 0.01
data:
  train:
    type: table
    path: /tmp/format_1/own_loss/customers.csv
    target: spend
    features: [age]
    columns: null
    keep: null
    separator: null
    decimal: null
    day_first: null
    label_case: null
    encoding: utf-8
  val: null
  val_fraction: 0.25
  test: null
  batch_size: 16
  shuffle: true
  drop_last: false
  workers: auto
  ops: []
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
    every_passes: 1
    every_steps: null
    every_minutes: 10
    keep_last: null
    monitor: val/loss
    mode: null
sweep: null
