"""What the families are written in. None of it imports NumPy, except `pieces`."""
