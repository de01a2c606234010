# Contrastive learning. An op makes two views of each image, and each view has to find the other among the batch's.
base: [fashion.yaml]
imports: [contrastive.py]
train: {save_dir: runs/contrastive, num_passes: 3}
model: contrastive.Encoder
task: {type: contrastive.InfoNce, temperature: 0.2}
data:
  ops:
    - {type: normalize, mean: 0, std: 255}
    - contrastive.TwoViews
    - {type: random_resized_crop, size: 28, scale: [0.4, 1]}
    - {type: random_resized_crop, size: 28, scale: [0.4, 1], key: other}
    - {type: random_flip, key: other}
optimizer: {lr: 0.002}
