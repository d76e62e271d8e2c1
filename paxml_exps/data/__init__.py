"""Corpora, tokenizers and the SeqIO tasks over them."""
