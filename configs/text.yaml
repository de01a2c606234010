# A small language model on the bytes of Python's language reference (Python Software Foundation).
# Get it with: python -m scripts.make_example_data
train:
  save_dir: runs/text
  num_passes: 4

data:
  train: {type: text, path: data/story.txt, block_size: 128}
  val_fraction: 0.05
  batch_size: 16

task: {type: language_model}

model: {type: gpt, layers: 4, width: 128, heads: 4}

optimizer:
  lr: 0.003
  weight_decay: 0.1
  clip_norm: 1.0
  schedule: {type: one_cycle, warmup_fraction: 0.1}
