# A small network, trained from scratch. With few photos, `trainer init --pretrained` does much better.
train:
  save_dir: {save_dir}
  num_passes: {epoch_count}
  precision: auto  # mixed precision where the hardware supports it

data:
  {sources}
  batch_size: {batch_size}
  ops:  # `trainer inspect --output grid.png` draws what they do
    - {{type: random_crop, size: {crop_size}, padding: {padding}}}
    - {{type: random_flip}}  # remove it if left and right matter, as in writing
    - {{type: normalize}}

task:
  type: {task}

model:
  type: cnn  # `trainer list model` shows its options
  channels: [32, 64, 128]
  dropout: 0.2

optimizer:
  type: muon  # it needs about half the epochs of adamw
  lr: 0.02  # another optimizer.type starts from its own default
  weight_decay: 0.05
  schedule: {{type: linear, warmup_steps: 20}}
  groups:
    - {{match: head, muon: false, lr: 0.002}}

hooks:
  checkpoint: {{keep_last: 2}}
