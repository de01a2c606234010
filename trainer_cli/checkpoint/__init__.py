"""The files that a run stores, and how they are read."""
