"""Budgets in tokens, and the attributes that follow from them."""
