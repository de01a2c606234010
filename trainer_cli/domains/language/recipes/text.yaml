# A small language model, trained from scratch. Try it with: trainer predict --prompt "Some words"
train:
  save_dir: {save_dir}
  num_passes: {epoch_count}
  precision: auto  # mixed precision where the hardware supports it

data:
  train:
    type: text
    path: {path}
    block_size: {block_size}  # the context length, in tokens
    tokenizer: {tokenizer}  # bytes, or a Hugging Face name{options}
  val_fraction: 0.05  # held out to select the best checkpoint
  batch_size: {batch_size}

task:
  type: language_model

model:
  type: gpt
  layers: 4
  width: 128
  heads: 4
  rotary: true

optimizer:
  type: muon  # it needs about a third of the steps of adamw
  lr: 0.02  # adamw needs about a tenth of this
  betas: [0.9, 0.95]
  weight_decay: 0.1
  clip_norm: 1.0
  schedule: {{type: linear, warmup_steps: 10}}
  groups:
    - {{match: tokens, muon: false}}

hooks:
  checkpoint: {{keep_last: 2}}  # the best checkpoint is kept as well
