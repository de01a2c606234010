# One model with two inputs and two heads: for a pair of digits, whether they are the same, and their sum.
imports: [two_heads.py]
train: {save_dir: runs/two_heads, num_passes: 15}
model: two_heads.PairNet
task: two_heads.SameAndSum
data:
  train: {type: two_heads.Pairs, path: trainer_cli/demo/digits_train.npz}
  val: {type: two_heads.Pairs, path: trainer_cli/demo/digits_test.npz}
  batch_size: 64
optimizer: {type: muon, lr: 0.01}
hooks:
  checkpoint: {monitor: val/sum_loss}
