"""Commands that inspect a config without training."""
