train:
  save_dir: run
  num_passes: 2
  device: cpu
  threads: 1
  lora: null
hooks:
  checkpoint:
    every_passes: null
  progress: null
  sample_answers: null
optimizer:
  lr: 0.01
model:
  type: huggingface
  name: tiny
task: language_model
data:
  train:
    type: chat
    path: chats.jsonl
  val_fraction: 0.25
  batch_size: 3
