"""Loading YAML files and overrides into one typed, frozen config. This package does not import torch."""
