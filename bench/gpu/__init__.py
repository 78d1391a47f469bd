"""Training benchmarks on one GPU."""
