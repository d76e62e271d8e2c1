"""Stacks whose layers differ, and the numbers of the layers that a model's arrays hold."""
