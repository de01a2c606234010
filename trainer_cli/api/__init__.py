"""`Model`: training, evaluation and prediction from Python."""
