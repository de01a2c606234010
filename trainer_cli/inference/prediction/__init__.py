"""Turning raw inputs into decoded predictions, and writing them to files."""
