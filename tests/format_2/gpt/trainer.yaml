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
  lr: 0.01
model:
  type: gpt
  layers: 1
  width: 8
  heads: 2
  rotary: true
  dropout: 0.1
task: language_model
data:
  train:
    type: text
    path: story.txt
    block_size: 8
  batch_size: 8
  val_fraction: 0.2
