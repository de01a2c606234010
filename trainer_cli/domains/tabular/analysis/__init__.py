"""Inference of a table's schema, task and split."""
