"""The HTML page about some runs."""
