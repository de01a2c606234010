"""Loaders, which turn a source's samples into batches on the device."""
