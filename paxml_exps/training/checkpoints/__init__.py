"""Saving checkpoints in the background, and restoring only whole ones."""
