# Reinforce the completions that earn higher rewards (GRPO). Try it with: trainer predict --prompt "Your question"
{imports}train:
  save_dir: {save_dir}
  num_passes: {epoch_count}
  precision: auto  # mixed precision where the hardware supports it
  activation_checkpointing: auto  # recomputes activations if the step does not fit in GPU memory
  val_every_steps: {val_every_steps}
  lora: {{rank: 8, alpha: 16, targets: all-linear}}  # null trains all the weights; then lower optimizer.lr to 0.000003
  micro_batch_size: 1  # the groups in one backward pass; a larger value is faster on a large GPU

data:
  train:
    type: prompts
    path: {path}{options}
  val_fraction: {val_fraction}  # held out to select the best checkpoint, by val/reward
  batch_size: {batch_size}  # prompts

task:
  type: grpo
  rewards: {rewards}  # built-in names, a reward model's path, or functions such as my_code.reward
  group_size: 8  # completions for each prompt
  max_new_tokens: 256
  beta: 0.0  # the weight of the KL divergence from the initial model

model:
  type: huggingface
  name: {model}
  dtype: auto  # of the frozen weights: the checkpoint's own on a GPU that supports it, else fp32

optimizer:
  type: adamw
  lr: 0.0001
  weight_decay: 0.0
  clip_norm: 1.0
  schedule: {{type: linear, warmup_steps: {warmup_steps}}}

hooks:
  checkpoint: {{keep_last: 2}}  # the best checkpoint is kept as well
