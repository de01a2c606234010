"""The data and charts of `trainer report`."""
