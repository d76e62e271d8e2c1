"""What a run on pairs needs of its reference model."""
