"""ONNX graphs that include a table's preprocessing."""
