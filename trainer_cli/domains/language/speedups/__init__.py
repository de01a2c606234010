"""Speed-ups for transformers."""
