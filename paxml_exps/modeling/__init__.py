"""Praxis layers and models that Praxis lacks."""
