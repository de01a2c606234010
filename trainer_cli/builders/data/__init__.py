"""Builders for sources, splits and loaders."""
