# A pretrained model with a new head. It is downloaded once, and the checkpoints then hold all of it.
train:
  save_dir: {save_dir}
  num_passes: {epoch_count}
  precision: auto  # mixed precision where the hardware supports it
  activation_checkpointing: auto  # recomputes activations if the step does not fit in GPU memory

data:
  {sources}
  batch_size: {batch_size}  # with no random op, the frozen model runs only once for each image

task:
  type: {task}

model:
  type: pretrained
  name: {model}
  fine_tune: false  # true also trains the pretrained weights, which is far slower
  dropout: 0.2

optimizer:
  type: adamw
  lr: 0.001
  weight_decay: 0.05
  schedule: {{type: cosine, warmup_steps: 10}}
  groups:
    - {{match: backbone.*, lr: 0.00001}}

hooks:
  checkpoint: {{keep_last: 1}}
