"""Stopping at a validation target."""

from collections.abc import Mapping

from praxis import base_hyperparams, pax_fiddle


class EarlyStoppingFn(base_hyperparams.FiddleBaseParameterizable):
    """Stops once a validation's log-perplexity is at or below the target.

    Attributes:
      target_log_pplx: the target. With None it never stops.
      dataset: the name of the validation input or set that counts. With None, the first input.
    """

    target_log_pplx: float | None = None
    dataset: str | None = None

    def __call__(
        self,
        metrics: Mapping[str, float],
        running_mode: object = None,
        global_step: int = 0,
        is_last_ckpt: bool = False,
        checkpoint_path: object = None,
    ) -> bool:
        prefix = f"eval_test_{self.dataset}/" if self.dataset else "eval_test_"
        keys = [key for key in metrics if key.startswith(prefix) and key.endswith("/log_pplx")]
        keys += [key for key in metrics if key.endswith(f"/metrics/{self.dataset}/log_pplx")]
        if self.target_log_pplx is None or not keys:
            return False
        return bool(metrics[keys[0]] <= self.target_log_pplx)


def set_early_stopping(
    task_p: pax_fiddle.Config, target_log_pplx: float | None
) -> pax_fiddle.Config:
    """Leaves an early-stopping function that the task already has."""
    if target_log_pplx is not None and task_p.early_stopping_fn is None:
        task_p.early_stopping_fn = pax_fiddle.Config(
            EarlyStoppingFn, target_log_pplx=target_log_pplx
        )
    return task_p
