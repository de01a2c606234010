"""The GPU benchmark. It downloads nothing: weights are random, in published shapes, and the data is generated."""
