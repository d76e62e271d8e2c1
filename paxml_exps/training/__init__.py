"""What we hook into Pax's trainer: validation, metrics and the job folder."""
