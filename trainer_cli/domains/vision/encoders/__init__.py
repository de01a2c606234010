"""Encoders for image files."""
