"""Text embedding models: their pooling, task, prediction and export."""
