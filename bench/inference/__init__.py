"""Evaluation and generation benchmarks."""
