"""Registered Pax experiments, and the tools that prove one before a TPU is rented."""

__version__ = "0.1.0"
