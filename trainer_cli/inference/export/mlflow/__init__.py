"""Exporting a model as a directory that MLflow loads."""
