"""The back end for CUDA GPUs: Triton kernels, replayed as CUDA graphs."""
