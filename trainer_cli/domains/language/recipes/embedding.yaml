# Fine-tune an embedding model. Then: trainer embed --input texts.txt --output vectors.npy
train:
  save_dir: {save_dir}
  num_passes: {epoch_count}
  precision: auto  # mixed precision where the hardware supports it
  micro_batch_size: {micro_batch_size}  # rows in memory at a time; the loss still compares the whole batch

data:
  train:
    type: pairs  # `trainer inspect` shows the texts as the model reads them
    path: {path}{options}
  val_fraction: {val_fraction}  # held out to select the best checkpoint
  split: {split}
  batch_size: {batch_size}  # a larger batch has more negatives

task:
  type: embedding

model:
  type: huggingface
  name: {model}

optimizer:
  type: adamw
  lr: 0.00005
  weight_decay: 0.0
  clip_norm: 1.0
  schedule: {{type: linear, warmup_steps: {warmup_steps}}}

hooks:
  checkpoint: {{monitor: val/{metric}, keep_last: 2}}  # the best checkpoint is kept as well
