"""What all Numba kernels share: the compiler's settings, vectors in registers and a counter-based RNG."""
