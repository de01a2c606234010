train:
  save_dir: run
  num_passes: 3
  device: cpu
  threads: 1
hooks:
  checkpoint:
    every_passes: null
  progress: null
  edit:
    type: edit_gpt.EditBuiltIns
optimizer:
  lr: 0.01
imports:
- edit_gpt.py
model:
  type: gpt
  layers: 1
  width: 4
  heads: 2
task: language_model
data:
  train:
    type: text
    path: story.txt
    block_size: 8
  batch_size: 8
  val_fraction: 0.2
