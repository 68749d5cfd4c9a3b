"""Qwen3.5, written once, on flat tokens."""
