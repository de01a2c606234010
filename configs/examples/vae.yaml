# A variational autoencoder. Its loss has named parts, and the KL term is phased in over the first steps.
base: [fashion.yaml]
imports: [vae.py]
train: {save_dir: runs/vae, num_passes: 5}
model: {type: vae.Vae, latent: 16}
task: {type: vae.Elbo, warmup_steps: 400}
optimizer: {type: adam, lr: 0.002}
hooks:
  samples: vae.Samples
