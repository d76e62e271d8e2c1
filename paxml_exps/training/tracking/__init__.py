"""What a run reports, and where that goes."""
