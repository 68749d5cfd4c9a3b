"""oneDNN matrix products, and Numba kernels for everything between them."""
