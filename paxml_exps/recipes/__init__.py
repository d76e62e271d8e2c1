"""Attributes in, Fiddle configs out. Each recipe is a function, and a mixin that calls it."""
