# Train on preferences. Check val/reward_accuracy with: trainer eval
train:
  save_dir: {save_dir}
  num_passes: {epoch_count}
  precision: auto  # mixed precision where the hardware supports it
  activation_checkpointing: auto  # recomputes activations if the step does not fit in GPU memory
  val_every_steps: {val_every_steps}
  lora: {{rank: 8, alpha: 16, targets: all-linear}}  # null trains all the weights; then lower optimizer.lr to {full_lr}
  micro_batch_size: auto  # splits a batch if a GPU runs out of memory

data:
  train:
    type: preference  # `trainer inspect` shows the prompts and the completions
    path: {path}{options}
  val_fraction: {val_fraction}  # held out to select the best checkpoint
  batch_size: {batch_size}  # rows

task:
  type: {task}{task_options}

model:
  type: huggingface
  name: {model}
  dtype: auto  # of the frozen weights: the checkpoint's own on a GPU that supports it, else fp32

optimizer:
  type: adamw
  lr: {lr}
  weight_decay: 0.0
  clip_norm: 1.0
  schedule: {{type: linear, warmup_steps: {warmup_steps}}}

hooks:
  checkpoint: {{keep_last: 2}}  # the best checkpoint is kept as well
