"""Conversations and preference pairs: from rows, through a template, to packed batches."""
