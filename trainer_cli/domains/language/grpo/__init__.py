"""Group relative policy optimization: its source, task and hook."""
