"""Registered Pax experiments, and the tools that prove one before a TPU is rented."""

from paxml_exps import moved

__version__ = "0.1.0"

moved.install()
