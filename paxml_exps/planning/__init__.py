"""TPU slices, and what an experiment costs on one. Nothing here imports JAX."""
