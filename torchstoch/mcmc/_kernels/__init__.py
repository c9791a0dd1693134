"""The transition kernels."""
