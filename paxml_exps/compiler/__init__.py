"""Compiling for a TPU slice that is not attached, and reading what the compiler reports."""
