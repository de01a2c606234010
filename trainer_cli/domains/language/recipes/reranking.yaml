# Fine-tune a reranker, which scores a query and a passage together.
train:
  save_dir: {save_dir}
  num_passes: {epoch_count}
  precision: auto  # mixed precision where the hardware supports it
  micro_batch_size: {micro_batch_size}  # splits a batch if a GPU runs out of memory

data:
  train:
    type: pairs
    path: {path}{options}
  ops:
    - {{type: tokenize, column: [{anchor}, {positive}], tokenizer: {model}, max_length: {max_length}}}
  val_fraction: {val_fraction}  # held out to select the best checkpoint
  split: {split}
  batch_size: {batch_size}

task:
  type: reranking

model:
  type: huggingface
  name: {model}

optimizer:
  type: adamw
  lr: 0.00002
  weight_decay: 0.0
  clip_norm: 1.0
  schedule: {{type: linear, warmup_steps: {warmup_steps}}}

hooks:
  checkpoint: {{monitor: val/{metric}, keep_last: 2}}  # the best checkpoint is kept as well
