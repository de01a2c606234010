"""Conversations: reading them from tables, and tokenizing them."""
