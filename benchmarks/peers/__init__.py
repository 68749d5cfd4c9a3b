"""onelook beside the fastest CPU engines that can run Qwen3.5. `python -m benchmarks.peers` is `make bench`."""
