"""Plain facts about experiments: specs, figures, look-up and checks. No JAX here."""
