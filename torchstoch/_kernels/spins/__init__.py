"""The kernels of quadratic models of spins."""
