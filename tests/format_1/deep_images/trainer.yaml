train: {num_passes: 2, save_dir: run}
data:
  train: {type: image_folder, path: scans, size: 4}
  val_fraction: 0.34
  batch_size: 2
model: {type: cnn, channels: [2]}
