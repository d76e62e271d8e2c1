"""Spreading a mesh over processes that have one GPU each, or virtual CPU devices."""

from paxml_exps.catalog.checks.devices import overrides_for
from paxml_exps.catalog.mesh import plan_infeed
from paxml_exps.catalog.overrides import as_flags
from paxml_exps.catalog.terms.finding import divisors_near, either
from paxml_exps.errors import InputError
from paxml_exps.launch.job import Job


def devices_each(job: Job, processes: int, *, most: int | None = None) -> int:
    """Raises InputError unless that many processes, of at most `most` devices, can run it."""
    mesh = job.figures.mesh
    if mesh is None:  # pmap takes what there is
        return 1
    each, rest = divmod(mesh.devices, processes)
    if rest or each > (most or each):
        counts = [mesh.devices] if most == 1 else divisors_near(processes, mesh.devices)
        raise InputError(
            f"The mesh of {job.spec.name} has {mesh.devices} device(s), which do not go into "
            f"{processes} process(es){' of one GPU' if most == 1 else ''}. Use {either(counts)}, "
            f"or train with the batch of {processes} device(s): "
            f"{as_flags(overrides_for(job.spec, mesh, processes))}"
        )
    if batch := job.figures.global_batch:
        passes = job.spec.attributes.get("GRADIENT_ACCUMULATION_STEPS", 1)
        plan_infeed(batch // passes, hosts=processes, devices_per_host=each)
    return each
