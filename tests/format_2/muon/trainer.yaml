train:
  save_dir: run
  num_passes: 3
  device: cpu
  threads: 1
  micro_batch_size: auto
hooks:
  checkpoint:
    every_passes: null
  progress: null
optimizer:
  type: muon
  lr: 0.01
  schedule:
    type: StepLR
    step_size: 2
    gamma: 0.7
  groups:
  - match: head
    muon: false
model:
  type: mlp
  hidden:
  - 6
data:
  train:
    type: arrays
    path: train.npz
  val_fraction: 0.2
  batch_size: 8
  sampler: balanced
