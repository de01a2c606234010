imports: []
train:
  save_dir: /tmp/format_1/images/run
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
  strategy: ddp
  activation_checkpointing: false
  sync_batch_norm: false
  on_nan: stop
model:
  type: cnn
  channels: [3]
  dropout: 0.2
  convs_per_block: 1
  batch_norm: true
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
    type: image_folder
    path: /tmp/format_1/images/photos
    size: 6
    fit: crop
  val: null
  val_fraction: 0.25
  test: null
  batch_size: 4
  shuffle: true
  drop_last: false
  workers: auto
  ops:
  - type: random_crop
    training_only: false
    size: 6
    padding: 1
    key: input
  - type: random_flip
    training_only: false
    p: 0.5
    vertical: false
    key: input
  - type: normalize
    training_only: false
    mean: null
    std: null
    key: input
  callbacks:
    op_schedule:
      type: op_schedule
      op: random_flip
      option: p
      values:
        '1': 0.9
      linear: false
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
