"""Calling Pax's trainer from Python, as `paxml.main` does from its flags."""

import sys

from absl import flags, logging
from absl.testing import flagsaver
from paxml import main as pax_main
from paxml import setup_jax

from paxml_exps.training import pax_patches
from paxml_exps.training.compiled import compilation_cache
from paxml_exps.training.environment import with_roomy_stack
from paxml_exps.training.experiment import Experiment


def prepare() -> None:
    """Sets up JAX and Pax's log, with the defaults of `paxml.main`."""
    pax_patches.install()
    flags.FLAGS.mark_as_parsed()
    logging.use_absl_handler()
    logging.set_verbosity(logging.INFO)
    logging.get_absl_handler().python_handler.stream = sys.stderr
    setup_jax.setup_jax(flags.FLAGS.globally_use_hardware_rng, None, None, False)
    compilation_cache.enable()


@with_roomy_stack
def train(experiment: Experiment, job_dir: str) -> None:
    """Trains, or resumes. Call `prepare()` and `experiment.validate()` first."""
    if isinstance(experiment, Experiment):
        experiment.claim(job_dir)  # before Pax writes to it
    with flagsaver.as_parsed(exp=type(experiment).__name__, job_log_dir=job_dir):
        pax_main.run(experiment)
