"""Image transforms and augmentations."""
