"""Training SmolTiny for a benchmark that can be started again."""

import dataclasses
from pathlib import Path

from paxml_exps.api import training
from paxml_exps.errors import ExpsError
from paxml_exps.formats import job_folder
from paxml_exps.lookup.entries import Catalog


def finishes(job: Path, settings: dict[str, object]) -> bool:
    """Trains the run unless it has ended before, and returns False if it diverges."""
    if job_folder.read_record(job).get("state") not in ("finished", "diverged"):
        entry = dataclasses.replace(Catalog().find("SmolTiny"), overrides=settings)
        try:
            training.train(entry, str(job), fresh=True)
        except ExpsError:
            if job_folder.read_record(job).get("state") != "diverged":
                raise
    return job_folder.read_record(job)["state"] != "diverged"
