"""Compilation with `torch.compile`, of the full step or of each repeated block."""
