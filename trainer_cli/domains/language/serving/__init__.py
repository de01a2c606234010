"""The routes of `trainer serve` for a model that generates text."""
