"""Language models, their data and text generation."""
