# A small student learns from a trained teacher's outputs. Train the teacher first: trainer train -c configs/digits.yaml
base: [../digits.yaml]
imports: [distillation.py]
train: {save_dir: runs/distillation, num_passes: 20}
model: {type: mlp, hidden: [32]}
task: {type: distillation.Distillation, teacher: runs/digits, temperature: 3}
