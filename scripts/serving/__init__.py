"""The load test and the API fuzzer of `trainer serve`, and what they share with its benchmarks."""
