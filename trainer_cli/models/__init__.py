"""The built-in models. Each infers its layer sizes from the data."""
