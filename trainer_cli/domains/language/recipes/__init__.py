"""The configs that `trainer init` writes for text and conversations."""
