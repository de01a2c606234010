"""Scoring generated text: the rewards of GRPO, which are also the generation metrics."""
