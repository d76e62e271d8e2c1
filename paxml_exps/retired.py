"""Released functions that nothing here calls any more, on top of what replaced them."""
