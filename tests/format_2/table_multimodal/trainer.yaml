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
  type: tabular
  hidden:
  - 6
  embedding_size: 2
  ramps: 3
  text_size: 3
data:
  train:
    type: table
    path: t.csv
    target: y
    columns:
      text:
        kind: text
        encoder: tiny
        ngrams: true
        max_length: 8
      file:
        kind: image
        root: photos
        size: 12
        encoder: tiny_vision
  val_fraction: 0.25
  split: stratified
  batch_size: 8
