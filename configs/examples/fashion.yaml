# The data of the image examples, with pixels from 0 to 1. Get it with: python scripts/fetch_fashion_mnist.py
data:
  train:
    type: arrays
    input: data/fashion-mnist/train-images-idx3-ubyte.gz
    target: data/fashion-mnist/train-labels-idx1-ubyte.gz
  val_fraction: 0.05
  batch_size: 128
  ops:
    - {type: normalize, mean: 0, std: 255}
