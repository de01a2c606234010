# Continue the pretraining of a language model on plain text. Try it with: trainer predict --prompt "Some words"
train:
  save_dir: {save_dir}
  num_passes: {epoch_count}
  precision: auto  # mixed precision where the hardware supports it
  activation_checkpointing: auto  # recomputes activations if the step does not fit in GPU memory
  val_every_steps: {val_every_steps}
  lora: {{rank: 16, alpha: 32, targets: all-linear}}  # null trains all the weights; then lower optimizer.lr to 0.00005
  micro_batch_size: auto  # splits a batch if a GPU runs out of memory

data:
  train:
    type: text
    path: {path}
    block_size: {block_size}  # the context length, in tokens{options}
  val_fraction: {val_fraction}  # held out to select the best checkpoint
  batch_size: {batch_size}  # blocks

task:
  type: language_model

model:
  type: huggingface
  name: {model}
  dtype: auto  # of the frozen weights: the checkpoint's own on a GPU that supports it, else fp32

optimizer:
  type: adamw
  lr: 0.0005
  weight_decay: 0.0
  clip_norm: 1.0
  schedule: {{type: linear, warmup_steps: {warmup_steps}}}

hooks:
  checkpoint: {{keep_last: 2}}  # the best checkpoint is kept as well
