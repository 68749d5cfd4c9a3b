"""Benchmarks, parity checks and evaluation."""
