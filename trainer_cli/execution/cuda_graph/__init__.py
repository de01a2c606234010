"""Steps replayed as CUDA graphs, which launch the same kernels without Python overhead."""
