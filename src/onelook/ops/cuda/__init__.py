"""Triton kernels, the tables that they read, and CUDA graphs."""
