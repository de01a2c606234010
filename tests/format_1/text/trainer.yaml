task: language_model
model:
  type: gpt
  layers: 1
  width: 4
  heads: 1
optimizer:
  type: sgd
  lr: 0.5
  momentum: 0.9
  clip_norm: 1
data:
  train:
    type: text
    path: story.txt
    block_size: 8
  val_fraction: 0.2
  batch_size: 8
train:
  num_passes: 2
  save_dir: run
hooks:
  checkpoint:
    every_passes: null
