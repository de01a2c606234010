imports:
- stored_code.py
train:
  freeze:
  - front
  num_passes: 2
model:
  type: stored_code.Net
optimizer:
  type: torch.optim.NAdam
  lr: 0.01
  groups:
  - match: head
    lr: 0.02
hooks:
  cool:
    type: stored_code.Cool
  checkpoint:
    every_passes: null
data:
  train:
    type: stored_code.Points
  val_fraction: 0.2
  batch_size: 8
  ops:
  - stored_code.jitter
