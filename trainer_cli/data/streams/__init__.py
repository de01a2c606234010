"""Data that is read sequentially, and whose length may be unknown."""
