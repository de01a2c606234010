"""The interface through which `trainer init` turns data into a config."""
