"""What a start takes over from the run that it resumes, or branches from."""

import contextlib
import dataclasses
import os

from paxml_exps import notes, storage
from paxml_exps.catalog.overrides import Path
from paxml_exps.errors import ExpsError
from paxml_exps.formats.record import Makeup
from paxml_exps.lookup.entries import Entry
from paxml_exps.lookup.stored_run import record_of_begun, with_parents_data
from paxml_exps.provenance import makeup
from paxml_exps.training import environment


def with_defaults_of(earlier: Makeup | None, entry: Entry) -> Entry:
    if not earlier:
        return entry
    spec = entry.spec
    unstated = {  # an import or a config.json gives these, and not the user
        name: dataclasses.replace(spec.settings[name], by_user=False)
        for name, value in entry.imported.items()
        if entry.overrides[name] == value
    }
    spec = dataclasses.replace(spec, settings={**spec.settings, **unstated})
    if not (kept := makeup.values_to_keep(earlier, spec)):
        return entry
    notes.note(makeup.said_of_kept(kept))
    return dataclasses.replace(entry, overrides={**entry.overrides, **kept})


def continuing(entry: Entry, job_dir: Path | None, *, fresh: bool = False) -> Entry:
    """A branch gets its parent's data. A run keeps the defaults that it began with."""
    entry, earlier = with_parents_data(entry, job_dir, fresh=fresh), None
    get = entry.spec.attributes.get
    folder = None if fresh else os.fspath(job_dir or get("JOB_DIR") or "")
    environment.keep_off_metadata_server(folder, get("BRANCH_FROM"))
    with contextlib.suppress(ExpsError), storage.briefly():  # the run's conditions report it
        earlier = makeup.to_go_on_from(folder, get("BRANCH_FROM"))
    if entry.tuning and earlier and (get("BRANCH_FROM") or record_of_begun(folder)):
        entry = entry.keeping(earlier.attributes)
    return with_defaults_of(earlier, entry)
