"""Exporting a model for deployment."""
