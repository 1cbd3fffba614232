"""Benchmarks of forge_rl: `make bench` and `make bench-overlap`. Give either `ARGS=--help`."""
