"""Installing Pax on the running Python. Nothing here imports JAX."""
