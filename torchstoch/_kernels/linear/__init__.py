"""The kernels of the linear models and of low-rank factorization."""
