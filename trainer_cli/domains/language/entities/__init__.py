"""Token classification: tagged texts, their windows, and entity-level metrics and predictions."""
