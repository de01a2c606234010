# The UCI handwritten digits, 8x8 pixels each: E. Alpaydin and C. Kaynak (1998), CC BY 4.0.
train:
  save_dir: runs/digits
  num_passes: 12
  precision: auto  # mixed precision where the hardware supports it

data:
  train: {{type: arrays, path: {train}}}
  val_fraction: 0.1  # held out to select the best checkpoint
  test: {{type: arrays, path: {test}}}
  batch_size: 32
  ops:
    - {{type: normalize}}

model:
  type: cnn  # `trainer list model` shows its options
  channels: [32, 64]
  dropout: 0.2

optimizer:
  type: adamw
  lr: 0.005
  schedule: {{type: one_cycle}}
