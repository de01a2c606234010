train:
  save_dir: run
  num_passes: 2
  device: cpu
  threads: 1
  lora:
    rank: 2
    also_train:
    - '*norm*'
hooks:
  checkpoint:
    every_passes: null
  progress: null
  sample_answers:
    count: 1
    max_new_tokens: 2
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
