"""Benchmarks: each times tensorprint beside its peers in one run. See docs/performance.md."""
