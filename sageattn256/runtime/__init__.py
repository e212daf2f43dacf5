"""Compiling, caching, loading and launching CUDA kernels."""
