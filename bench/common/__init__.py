"""Workloads and measurement code that the benchmarks share."""
