"""The CPU backend: Numba kernels, with oneDNN for the matrix products in floating point and on AMX."""
