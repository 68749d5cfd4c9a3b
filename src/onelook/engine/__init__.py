"""Prefix tree, cache, scheduler and the `Engine` over them."""
