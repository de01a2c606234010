imports: []
train:
  save_dir: /tmp/format_1/sweep/run/trial-001
  init_model_path: null
  missing_parameters: fail
  start_pass: 0
  num_passes: 2
  max_steps: null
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
  type: classification
  loss: null
  metrics: null
optimizer:
  type: adamw
  lr: 0.05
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
    path: /tmp/format_1/sweep/train.npz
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
  progress: null
  checkpoint:
    type: checkpoint
    priority: null
    every_passes: null
    monitor: val/loss
    mode: min
    every_steps: null
    every_minutes: 10
    keep_last: null
  pause:
    type: pause.InSecondTrial
    priority: null
sweep:
  space:
    optimizer.lr: [0.001, 0.05, 0.01]
  method: grid
  trials: null
  monitor: val/loss
  mode: null
  prune: false
