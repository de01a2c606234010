train:
  save_dir: {save_dir}
  num_passes: {epoch_count}

data:
  {sources}
  batch_size: {batch_size}
  repeat: {repeat}  # times that each row is used in an epoch

task:
  type: {task}

model:
  type: tabular  # `trainer list model` shows its options
  nets: {nets}
  hidden: {hidden}
  embedding_size: {embedding_size}
  ramps: {ramps}
  waves: {waves}
  bins: false
  gated: true
  dropout: 0
  category_dropout: 0.1{model_options}

optimizer:
  type: adamw
  lr: {lr:.3g}
  betas: [0.9, 0.95]
  weight_decay: 0.02
  schedule: {{type: cosine, warmup_steps: {warmup_steps}}}{groups}

hooks:{ema}
  early_stopping: {{patience: {patience}{max_degradation}{monitor}}}
  checkpoint: {{keep_last: 1{monitor}}}
