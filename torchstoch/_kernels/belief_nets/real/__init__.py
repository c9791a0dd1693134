"""Gaussian units on a CPU. PyTorch does their dense products, and Numba what would take it many passes."""
