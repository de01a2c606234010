"""Utilities that all layers share."""
