train:
  save_dir: {save_dir}
  num_steps: {step_count}
  val_every_steps: {validation_interval}
  refit: true  # after the backtests, train again on all rows, so that the final model has the newest ones

data:
  train:
    {source}
  val_fraction: {val_fraction}  # backtests on the last {held_out_steps} steps of each series, and at most half of it
  batch_size: {batch_size}
  repeat: {repeat}  # so that one epoch has enough windows for all steps

task:
  type: forecasting
  combine: true  # average with statistical forecasts, as far as the backtests show a gain

model:
  type: forecaster  # `trainer list model` shows its options
  nets: 4
  width: 128
  depth: 2
  dropout: 0.1

optimizer:
  type: adamw
  lr: {learning_rate}
  betas: [0.9, 0.98]
  weight_decay: 0.01
  clip_norm: 1.0
  schedule: {{type: linear, warmup_steps: 30}}

hooks:
  checkpoint: {{keep_last: 1}}
