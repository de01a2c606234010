# A physics-informed network solves a damped oscillator's equation, on LBFGS. Its loss takes derivatives of the model.
imports: [pinn.py]
train: {save_dir: runs/pinn, num_steps: 40}
model: pinn.Solution
task: {type: pinn.Oscillator, damping: 0.5, frequency: 6}
data:
  train: {type: pinn.Times, count: 128}
  val: {type: pinn.Times, count: 101}
  batch_size: 128
  shuffle: false
optimizer: {type: LBFGS, lr: 1, line_search_fn: strong_wolfe}
hooks:
  checkpoint: {every_passes: 20, keep_last: 1}
