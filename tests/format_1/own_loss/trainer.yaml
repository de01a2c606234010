train: {num_passes: 2, save_dir: run}
data:
  train: {type: table, path: customers.csv, target: spend, features: [age]}
  val_fraction: 0.25
  batch_size: 16
task: {type: regression, loss: {type: torch.nn.SmoothL1Loss}}
model: {type: mlp, hidden: [2]}
