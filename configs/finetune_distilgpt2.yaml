# Teach DistilGPT2 a text. Needs: pip install ".[huggingface]"
train:
  save_dir: runs/distilgpt2
  num_passes: 2

data:
  train: {type: text, path: data/story.txt, block_size: 128, tokenizer: "${model.name}"}
  val_fraction: 0.05
  batch_size: 4

task: {type: language_model}

model: {type: huggingface, name: distilbert/distilgpt2}

optimizer:
  lr: 0.0001
  clip_norm: 1.0
  schedule: {type: linear, warmup_steps: 5}

hooks:
  checkpoint: {keep_last: 1}
