train:
  save_dir: run
  num_passes: 3
  device: cpu
  threads: 1
hooks:
  checkpoint:
    every_passes: null
  progress: null
optimizer:
  type: sgd
  momentum: 0.9
  schedule:
    type: cosine
    warmup_steps: 2
  clip_norm: 1.0
model:
  type: cnn
  channels:
  - 4
  dropout: 0.3
task:
  type: classification
  metrics:
  - f1
  loss:
    type: cross_entropy
    weight: balanced
data:
  train:
    type: arrays
    path: train.npz
  val_fraction: 0.2
  batch_size: 8
  ops:
  - type: random_crop
    size: 6
    padding: 1
  - random_flip
  - random_erasing
  - normalize
  - mixup
  callbacks:
    op_schedule:
      op: random_flip
      option: p
      values:
        1: 0.9
