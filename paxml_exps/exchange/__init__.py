"""Exchanging models with other systems."""
