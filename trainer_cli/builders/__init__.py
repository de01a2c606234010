"""Builders that construct objects from a config, for the commands and for `Model`."""
