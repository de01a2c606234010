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
  type: cnn
  channels: [4]
  dropout: 0.3
  convs_per_block: 1
  batch_norm: true
task:
  type: classification
  metrics:
  - type: f1
  loss:
    type: cross_entropy
    weight: balanced
    label_smoothing: 0.0
  class_axis: null
  positive: null
  threshold: null
  calibrate: true
optimizer:
  type: sgd
  lr: 0.01
  schedule:
    type: cosine
    warmup_steps: 2
    final_factor: 0.0
  clip_norm: 1.0
  groups: []
  momentum: 0.9
  weight_decay: 0.0
  nesterov: false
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
  ops:
  - type: random_crop
    training_only: false
    size: 6
    padding: 1
    key: input
    keys: null
  - type: random_flip
    training_only: false
    p: 0.5
    vertical: false
    key: input
    keys: null
  - type: random_erasing
    training_only: false
    p: 0.5
    scale: [0.02, 0.33]
    ratio: [0.3, 3.3]
    value: 0.0
    key: input
    keys: null
  - type: normalize
    training_only: false
    mean: null
    std: null
    key: input
    keys: null
  - type: mixup
    training_only: false
    alpha: 0.2
    key: input
    keys: null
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
