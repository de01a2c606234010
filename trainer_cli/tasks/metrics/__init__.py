"""Metrics over an entire split, and the postprocessing that is fitted on validation rows."""
