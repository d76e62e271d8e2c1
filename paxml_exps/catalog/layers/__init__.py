"""The kinds of attention, feed-forward block and norm. `table.py` lists them."""
