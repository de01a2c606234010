"""The `pairs` source: texts that belong together, for embedding models and rerankers."""
