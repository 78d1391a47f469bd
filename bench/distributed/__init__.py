"""Benchmarks of several ranks or swarm peers."""
