"""Training benchmarks in one process."""
