"""Triton kernels, each of which works through any number of tensors in one launch. They have not run on a card."""
