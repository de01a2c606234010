"""Data loading. A batch is determined only by the seed, the epoch and the batch index."""
