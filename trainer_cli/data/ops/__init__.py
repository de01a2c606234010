"""Ops that transform or print samples."""
