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
  type: tabular
  hidden: [6]
  embedding_size: 2
  ramps: 3
  text_size: 3
  dropout: 0.2
  nets: 1
  waves: 0
  bins: true
  gated: false
  category_dropout: 0.0
  text_dropout: 0.0
  fine_tune: false
task:
  type: multi_label
  threshold: f1
  loss: null
  metrics: null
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
    type: table
    path: /tmp/project/t.csv
    target: labels
    label_separator: ;
    columns:
      text:
        kind: text
        encoder: ngrams
        ngrams: false
        max_length: 256
      y: ignore
    features: null
    keep: null
    weight: null
    header: null
    sheet: null
    separator: null
    decimal: null
    day_first: null
    label_case: null
    encoding: utf-8
  val: null
  val_fraction: 0.25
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
