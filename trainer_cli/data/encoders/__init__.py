"""Encoders, which convert a raw input or target to numeric values with parameters fitted on the training split."""
