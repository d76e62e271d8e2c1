"""An MLP language model."""

from jax import numpy as jnp
from praxis import py_utils
from praxis.layers import models


class NextTokenMlp(models.ClassificationMLPModel):
    """Predicts each token from the one before, under cross-entropy.

    Praxis's model has the same weights, but minimises its accuracy, which has no gradient.
    """

    def compute_predictions(self, input_batch: py_utils.NestedMap) -> py_utils.NestedMap:
        features = self.mlp_layers_0(self.softmax.emb_lookup(input_batch.ids))
        return self.softmax(
            features, input_batch.weights[..., None], class_ids=input_batch.labels[..., None]
        )

    def compute_loss(
        self, predictions: py_utils.NestedMap, input_batch: py_utils.NestedMap
    ) -> tuple[py_utils.NestedMap, py_utils.NestedMap]:
        tokens = predictions.total_weight
        right = (predictions.per_example_argmax == input_batch.labels) * input_batch.weights
        metrics = py_utils.NestedMap(
            total_loss=(predictions.avg_xent, tokens),
            log_pplx=(predictions.avg_xent, tokens),
            fraction_of_correct_next_step_preds=(right.sum() / jnp.maximum(tokens, 1), tokens),
        )
        return metrics, py_utils.NestedMap()
