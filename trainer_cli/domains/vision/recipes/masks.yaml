train:
  save_dir: {save_dir}
  num_passes: {epoch_count}
  precision: auto  # mixed precision where the hardware supports it

data:
  {sources}
  batch_size: {batch_size}
  ops:  # `trainer inspect --output grid.png` draws what they do; with `keys`, a mask moves with its image
    - {{type: random_resized_crop, size: "${{data.train.size}}", scale: [0.6, 1.0], keys: [input, target]}}
    - {{type: random_flip, keys: [input, target]}}  # remove it if left and right are different classes
    - {{type: normalize}}

task: segmentation

model:
  type: unet  # `trainer list model` shows its options

optimizer:
  type: adamw
  lr: 0.003
  schedule: {{type: one_cycle}}

hooks:
  checkpoint: {{keep_last: 1}}
