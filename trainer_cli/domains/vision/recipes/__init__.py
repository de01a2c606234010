"""The configs that `trainer init` writes for images."""
