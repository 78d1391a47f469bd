"""Benchmarks. Run a module as `python -m bench.PACKAGE.MODULE` from the repository root."""
