"""Scoring weights: on validation sets, and on benchmarks."""
