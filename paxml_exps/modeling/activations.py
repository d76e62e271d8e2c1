"""Activations that ACTIVATION_CLS cannot name among Praxis's."""

from praxis import layers


class ExactGELU(layers.GELU):
    """With the error function, where Praxis's default is the tanh approximation."""

    approximate: bool = False
