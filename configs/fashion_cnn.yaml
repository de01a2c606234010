# Fashion-MNIST (Zalando Research, MIT licence). Get it with: python scripts/fetch_fashion_mnist.py
train:
  save_dir: runs/fashion
  num_passes: 12

data:
  train:
    type: arrays
    input: data/fashion-mnist/train-images-idx3-ubyte.gz
    target: data/fashion-mnist/train-labels-idx1-ubyte.gz
  val_fraction: 0.05  # this selects the checkpoint; the test set only evaluates it
  test:
    type: arrays
    input: data/fashion-mnist/t10k-images-idx3-ubyte.gz
    target: data/fashion-mnist/t10k-labels-idx1-ubyte.gz
  batch_size: 128
  ops:
    - {type: random_flip}
    - {type: normalize}

model: {type: cnn, channels: [32, 64, 128], dropout: 0.3}

task:
  loss: {type: cross_entropy, label_smoothing: 0.05}

optimizer:
  type: adamw
  lr: 0.004
  weight_decay: 0.1
  schedule: {type: one_cycle}
