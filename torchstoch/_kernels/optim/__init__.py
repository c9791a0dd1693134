"""The fused steps of the optimizers: Numba's for the CPU here, and Triton's in `cuda`."""
