"""Training a language model on full completions: preferences and rewards."""
