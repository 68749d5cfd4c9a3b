"""The few functions that the model is made of, once for each kind of device.

`interface.py` declares them, `reference.py` defines them in plain PyTorch, and `cpu/` and `cuda/` override them with
kernels. `selection.py` picks the backend.
"""
