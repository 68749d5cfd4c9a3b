"""The work behind `onelook bench`, `parity`, `eval` and `calibrate`. The project's own timings are in `benchmarks/`."""
