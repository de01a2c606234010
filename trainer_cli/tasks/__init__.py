"""Tasks, which define a loss, its weight, metrics and decoded predictions."""
