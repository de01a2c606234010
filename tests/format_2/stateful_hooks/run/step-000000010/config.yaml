imports: []
train:
  save_dir: /tmp/project/run
  init_model_path: null
  missing_parameters: fail
  start_pass: 0
  num_passes: 9
  num_steps: null
  max_steps: 10
  val_every_steps: null
  seed: 0
  micro_batch_size: null
  freeze: []
  lora: null
  device: cpu
  precision: fp32
  speedups: true
  compile: auto
  cuda_graph: auto
  threads: 1
  deterministic: false
  strategy: ddp
  activation_checkpointing: false
  sync_batch_norm: false
  on_nan: stop
model:
  type: mlp
  hidden: [6]
  batch_norm: true
  activation: relu
  dropout: 0.0
task:
  type: classification
  loss: null
  metrics: null
  class_axis: null
  positive: null
  threshold: null
  calibrate: true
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
optimizers: null
data:
  train:
    type: arrays
    path: /tmp/project/train.npz
    input: null
    target: null
    channels_last: false
    scale_target: false
  val: null
  val_fraction: 0.2
  folds: null
  split: auto
  split_seed: null
  test: null
  batch_size: 8
  shuffle: true
  repeat: 1
  sampler: null
  collate: null
  drop_last: false
  workers: auto
  ops: []
  callbacks: {}
hooks:
  logger:
    type: logger
    priority: null
    every_steps: 50
  progress: null
  checkpoint:
    type: checkpoint
    priority: null
    every_passes: null
    every_steps: null
    every_minutes: 10
    keep_last: null
    monitor: null
    mode: null
  ema:
    type: ema
    priority: null
    decay: 0.9
    warmup: true
  early_stopping:
    type: early_stopping
    priority: null
    patience: 4
    min_delta: 10.0
    monitor: val/loss
    mode: null
  reduce_on_plateau:
    type: reduce_on_plateau
    priority: null
    patience: 1
    min_delta: 10.0
    monitor: val/loss
    factor: 0.5
    min_scale: 0.001
    mode: null
  parameter_stats:
    type: parameter_stats
    priority: null
    every_steps: 4
    show: false
  time_limit:
    type: time_limit
    priority: null
    hours: 1.0
    minutes: 0
    seconds: 0
sweep: null
