"""Optax's Muon for the layers' matrices, and AdamW for embeddings and vectors.

Muon's step is scaled to the size of AdamW's, so one rate and one weight decay serve both.
"""

from collections.abc import Mapping

import jax
import optax

from paxml_exps.catalog.attributes import ATTRIBUTES
from paxml_exps.modeling.optimizers.batching import map_alike
from paxml_exps.modeling.optimizers.layerwise import AdamW, momentum_of
from paxml_exps.modeling.optimizers.owners import Arrays, at_owners
from paxml_exps.modeling.optimizers.stacks import Stack, Stacks


def _in_two(
    stacks: Stacks, matrices: optax.GradientTransformation, others: optax.GradientTransformation
) -> optax.GradientTransformation:
    """Each transformation sees () in place of the other's weights, and keeps no state for them."""

    def parts(tree: optax.Updates) -> list[optax.Updates]:
        return [
            jax.tree.map(lambda s, x, side=side: x if s.decays == side else (), stacks, tree)
            for side in (True, False)
        ]

    def init(weights: optax.Params) -> optax.OptState:
        return tuple(
            t.init(part) for t, part in zip((matrices, others), parts(weights), strict=True)
        )

    def update(
        gradients: optax.Updates, state: optax.OptState, _: object = None
    ) -> tuple[optax.Updates, optax.OptState]:
        both = zip((matrices, others), parts(gradients), state, strict=True)
        steps, states = zip(*(t.update(part, own) for t, part, own in both), strict=True)
        return jax.tree.map(lambda s, a, b: a if s.decays else b, stacks, *steps), states

    return optax.GradientTransformation(init, update)


class Muon(AdamW):
    momentum_decay: float = ATTRIBUTES["MUON_BETA"].default
    iterations: int = ATTRIBUTES["MUON_STEPS"].default
    rms: float = ATTRIBUTES["MUON_RMS"].default
    muon_factors: Mapping[str, float] | None = None  # as `adam_factors`, for the layers' matrices

    def step_factor(self, stack: Stack, name: str) -> float:
        if not stack.decays:
            return super().step_factor(stack, name)
        return (self.muon_factors or {}).get(name, 1)

    def _orthogonal(self, momentum: jax.Array) -> Arrays:
        """Takes one layer's matrix. Optax keeps no momentum of its own here."""
        matrix = momentum.reshape(len(momentum), -1)
        muon = optax.contrib.scale_by_muon(ns_steps=self.iterations, beta=0, nesterov=False)
        step, _ = muon.update(matrix, muon.init(matrix))
        return (self.rms * max(matrix.shape) ** 0.5 * step.reshape(momentum.shape),)

    def _steps(self, stacks: Stacks, momenta: optax.Updates) -> optax.Updates:
        def of_alike(stack: Stack, together: jax.Array) -> jax.Array | tuple[()]:
            if not stack.decays:
                return ()
            (steps,) = at_owners(
                self._orthogonal,
                (together,),
                leading=(None, *stack.layer_axes),
                takes=[stack.stored_axes],
                gives=[stack.stored_axes],
            )
            return steps

        return map_alike(of_alike, stacks, momenta)

    def direction(self, stacks: Stacks) -> list[optax.GradientTransformation]:
        orthogonal = optax.stateless(lambda momenta, _: self._steps(stacks, momenta))
        momentum = [] if self.schedule_free else [momentum_of(self.momentum_decay, True)]
        adam = optax.chain(*super().direction(stacks))
        return [_in_two(stacks, optax.chain(*momentum, orthogonal), adam)]
