"""How a step is executed, with its precision, compilation, CUDA graphs and other speed-ups."""
