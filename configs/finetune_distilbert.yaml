# Classify a table's text column with DistilBERT. Needs: pip install ".[huggingface]"
train:
  save_dir: runs/distilbert
  num_passes: 3

data:
  train: {type: table, path: data/reviews.csv, target: label}
  val_fraction: 0.1
  batch_size: 16
  ops:
    - {type: tokenize, column: text, tokenizer: "${model.name}", max_length: 128}

model: {type: huggingface, name: distilbert/distilbert-base-uncased}

optimizer:
  lr: 0.00005
  clip_norm: 1.0
  schedule: {type: linear, warmup_steps: 10}

hooks:
  checkpoint: {keep_last: 1}
