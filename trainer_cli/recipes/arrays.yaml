train:
  save_dir: {save_dir}
  num_passes: {epoch_count}{precision}

data:
  train:
    type: arrays
    path: {path}{subset}
    channels_last: {channels_last}  # true for images stored as (height, width, channels)
    scale_target: {scale_target}  # in regression; metrics and predictions stay in the original units
  {evaluation}
  batch_size: {batch_size}
  ops:
    - {{type: normalize}}

task:
  type: {task}

model:
  type: {model}  # `trainer list model` shows its options

optimizer:
  type: adamw
  lr: 0.003
  schedule: {{type: one_cycle}}

hooks:
  checkpoint: {{keep_last: 2}}
