# An LSTM tags each token of a sequence. Sequences differ in length, so they are batched by length and padded.
imports: [tagger.py]
train: {save_dir: runs/tagger, num_passes: 5}
model: tagger.Tagger
task: {type: classification, class_axis: -1}
data:
  train: {type: tagger.Brackets, count: 2000}
  val:
    usual: {type: tagger.Brackets, count: 200, seed: 1}
    longer: {type: tagger.Brackets, count: 200, seed: 2, longest: 60}
  batch_size: 32
  sampler: {type: by_length, key: tokens}
  collate: pad
optimizer:
  lr: 0.01
  schedule: {type: StepLR, step_size: 2, gamma: 0.5, interval: pass}
