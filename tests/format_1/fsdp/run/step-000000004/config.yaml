imports: []
train:
  save_dir: /tmp/format_1/fsdp/run
  init_model_path: null
  missing_parameters: fail
  start_pass: 0
  num_passes: 2
  max_steps: 4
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
  strategy: fsdp
  activation_checkpointing: false
  sync_batch_norm: false
  on_nan: stop
model:
  type: mlp
  hidden: [4]
  activation: relu
  dropout: 0.0
  batch_norm: false
task:
  type: classification
  loss: null
  metrics: null
optimizer:
  type: adamw
  lr: 0.01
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
    type: arrays
    path: /tmp/format_1/fsdp/train.npz
    input: null
    target: null
    channels_last: false
    scale_target: false
  val: null
  val_fraction: 0.2
  test: null
  batch_size: 8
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
    every_passes: null
    every_steps: null
    every_minutes: 10
    keep_last: null
    monitor: val/loss
    mode: null
  ema:
    type: ema
    priority: null
    decay: 0.999
    warmup: true
sweep: null
