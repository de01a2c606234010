"""The `preference` source: completions that were compared or labelled."""
