imports: []
train:
  save_dir: /tmp/format_1/text/run
  init_model_path: null
  missing_parameters: fail
  start_pass: 0
  num_passes: 2
  max_steps: 6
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
  type: gpt
  layers: 1
  width: 4
  heads: 1
  dropout: 0.0
task:
  type: language_model
  loss: null
  metrics: null
optimizer:
  type: sgd
  lr: 0.5
  schedule:
    type: constant
    warmup_steps: 0
  clip_norm: 1.0
  groups: []
  momentum: 0.9
  weight_decay: 0.0
  nesterov: false
data:
  train:
    type: text
    path: /tmp/format_1/text/story.txt
    block_size: 8
    tokenizer: bytes
    encoding: utf-8-sig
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
sweep: null
