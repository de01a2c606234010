"""Encoders for a table's columns."""
