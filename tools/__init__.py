"""Generators of the index and of docs. They are not in the wheel."""
