"""Keeping compiled programs, so that each is compiled once."""
