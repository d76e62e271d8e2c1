"""Training losses other than the next token's cross-entropy."""
