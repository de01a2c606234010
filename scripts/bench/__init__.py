"""The benchmark. Each contender runs in its own process, interleaved with the others."""
