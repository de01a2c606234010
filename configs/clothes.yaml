# A directory of images: 5,000 of Fashion-MNIST (Zalando Research, MIT licence) as PNG files.
# Get it with: python -m scripts.make_example_data
train:
  save_dir: runs/clothes
  num_passes: 12

data:
  train: {type: image_folder, path: data/clothes, size: 28}
  val_fraction: 0.1
  batch_size: 32
  ops:
    - {type: random_resized_crop, size: 28, scale: [0.8, 1.0]}
    - {type: random_flip}
    - {type: color_jitter}
    - {type: normalize}
    - {type: random_erasing, p: 0.25}

model: {type: cnn, dropout: 0.2}

optimizer:
  lr: 0.003
  weight_decay: 0.05
  schedule: {type: one_cycle}
