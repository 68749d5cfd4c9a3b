"""Twins: checkpoints with the layout and shapes of Qwen3.5 and the Cua-S1 adapters, and seeded random weights.

The work that a model does does not depend on its values, so a twin costs what the real model costs. Its answers mean
nothing. The tests build their still smaller checkpoints from the same parts.
"""
