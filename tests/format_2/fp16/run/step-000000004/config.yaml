imports: []
train:
  save_dir: /tmp/project/run
  init_model_path: null
  missing_parameters: fail
  start_pass: 0
  num_passes: 3
  num_steps: null
  max_steps: 4
  val_every_steps: null
  seed: 0
  micro_batch_size: null
  freeze: []
  lora: null
  device: cpu
  precision: fp16
  speedups: true
  compile: auto
  cuda_graph: auto
  threads: 1
  deterministic: false
  strategy: ddp
  activation_checkpointing: false
  sync_batch_norm: false
  on_nan: skip
model:
  type: mlp
  hidden: [6]
  activation: relu
  dropout: 0.0
  batch_norm: false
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
sweep: null
