"""Sweeps and scaling ladders: checking their trials, pricing them, and training them."""
