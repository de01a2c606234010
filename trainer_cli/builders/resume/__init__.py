"""Decide where a run starts, and load the state that it resumes from."""
