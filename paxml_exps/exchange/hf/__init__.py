"""Exchanging weights with Hugging Face's `transformers`."""
