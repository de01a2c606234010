"""Language models and their families."""
