"""Showing how experiments differ from each other, or from what they were."""
