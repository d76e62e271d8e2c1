"""Builds muP and CompleteP into a real model. `catalog.parametrization` has their constants."""
