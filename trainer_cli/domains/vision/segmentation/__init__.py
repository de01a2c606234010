"""Semantic segmentation from images and masks."""
