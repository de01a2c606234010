"""Rerankers, and the ranking metrics that they share with embedding models."""
