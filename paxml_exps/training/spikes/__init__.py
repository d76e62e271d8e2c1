"""Getting past a spike in the loss, by skipping an update or by going back to a checkpoint."""
