"""The training loop (`Runner`), the training step (`Step`), and evaluation."""
