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
task:
  type: multi_label
  threshold: f1
data:
  train:
    type: table
    path: t.csv
    target: labels
    label_separator: ;
    columns:
      text:
        kind: text
        encoder: ngrams
      y: ignore
  val_fraction: 0.25
  batch_size: 8
