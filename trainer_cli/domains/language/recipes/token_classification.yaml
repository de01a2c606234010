# Fine-tune an encoder to find entities. Then: trainer predict --input texts.txt --output entities.jsonl
train:
  save_dir: {save_dir}
  num_passes: {epoch_count}
  precision: auto  # mixed precision where the hardware supports it
  micro_batch_size: auto  # splits a batch if a GPU runs out of memory
  freeze: [{embedding_pattern}]  # the vocabulary's embeddings: steps are faster without them

data:
  train:
    type: tagged_text  # `trainer inspect` shows the entities as the model reads them
    path: {path}{options}
    max_length: {max_length}  # in tokens; a longer text is read in overlapping windows
  {evaluation}
  batch_size: {batch_size}{sampler}

task:
  type: token_classification
  outside_weight: {outside_weight}  # of words outside entities in the loss; raise it for precision, or lower it for recall

model:
  type: huggingface
  name: {model}

optimizer:
  type: adamw
  lr: {learning_rate}
  groups: [{{match: {head_pattern}, lr: {head_learning_rate}}}]  # the output layer learns faster than the encoder
  weight_decay: 0.01
  clip_norm: 1.0
  schedule: {{type: linear, warmup_steps: {warmup_steps}}}

hooks:
  checkpoint: {{monitor: val/f1, keep_last: 2}}  # the best checkpoint is kept as well
