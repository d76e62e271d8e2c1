"""One checkpoint at a time: against Pax's own reader and writer, damage, and a failing bucket."""

import dataclasses
import itertools
import shutil

import jax
import numpy as np
import optax
import pytest
from bucket import contents
from jax import numpy as jnp
from jax.sharding import PartitionSpec as P
from paxml import checkpoints
from paxml.checkpoint_types import CheckpointType
from paxml.train_states import TrainState
from praxis import py_utils, trees

from paxml_exps import storage
from paxml_exps.errors import InputError
from paxml_exps.formats import checkpoint_files
from paxml_exps.stack import support
from paxml_exps.storage import lock, retrying
from paxml_exps.training import pax_patches
from paxml_exps.training.checkpoints import restoring
from paxml_exps.training.checkpoints.checksum import Sums
from paxml_exps.training.checkpoints.layouts import CheckpointLayout
from paxml_exps.training.checkpoints.pruning import Pruner, RetentionPolicy
from paxml_exps.training.checkpoints.saving import PendingSave, SaveSettings
from paxml_exps.training.checkpoints.snapshot import copy_to_host

NOTE = checkpoint_files.CheckpointRecord(3, "", "", {}, run_id="ours")
NAME = "checkpoint_00000003"
ON_A_MESH = [CheckpointLayout.OCDBT, CheckpointLayout.ZARR]


def mesh_of(*shape):
    return jax.sharding.Mesh(np.reshape(jax.devices(), shape), ("x", "y"))


def tree(step, w, scale, count):
    moments = py_utils.NestedMap(count=count, m={"w": w, "scale": optax.MaskedNode()})
    return TrainState(step, {"params": {"w": w, "scale": scale}}, [(moments,)], ())


SPECS = tree(P(), P("x", "y"), P("y"), P())
VALUES = tree(
    np.uint32(3),
    np.random.default_rng(0).normal(size=(64, 48)).astype(np.float32),
    np.zeros(8, jnp.bfloat16),  # chunks that are all zero must not be taken for missing
    np.int32(3),
)
SHAPES = trees.get_shape_dtype(VALUES)


def placed(values=VALUES):
    mesh = mesh_of(2, 2)
    return jax.tree.map(
        lambda x, spec: jax.device_put(x, jax.sharding.NamedSharding(mesh, spec)), values, SPECS
    )


def save(folder, layout=CheckpointLayout.OCDBT, name=NAME, note=NOTE, values=VALUES):
    checkpoint = storage.at(folder) / "checkpoints" / name
    PendingSave(placed(values), SHAPES, SaveSettings(layout)).write(checkpoint, note)
    return checkpoint


def read(checkpoint):
    return restoring.read_state(
        restoring.StoredCheckpoint(checkpoint), SHAPES, mesh_of(4, 1), SPECS, SHAPES
    )


def assert_whole(state):
    jax.tree.map(np.testing.assert_array_equal, state, VALUES)


@pytest.mark.short
@pytest.mark.parametrize("layout", ON_A_MESH)
def test_a_copy_verifies_itself_on_another_mesh_and_stock_pax_reads_it(layout, bucket, tmp_path):
    checkpoint = save(bucket / "job", layout)
    assert 429 not in {request.status for request in bucket.requests()} or support.uses_stock_pax()
    assert_whole(read(checkpoint))
    copy = bucket.download(f"job/checkpoints/{NAME}", tmp_path / NAME)
    assert_whole(read(copy))
    weights = jax.tree.leaves(VALUES.mdl_vars)
    whole = copy_to_host(["", ""], weights, jax.tree.leaves(SHAPES.mdl_vars), is_pmap=False)
    assert checkpoint_files.note_in(copy).weights == Sums.of(whole).checksum([True, True]).digest
    options = {"tensorstore_use_ocdbt": layout is CheckpointLayout.OCDBT, "state_specs": SPECS}
    assert_whole(
        pax_patches.stock_restore(
            SHAPES, bucket / "job/checkpoints", mesh_of(1, 4), CheckpointType.GDA, **options
        )
    )


def test_the_number_of_objects_does_not_grow_with_the_arrays(bucket):
    many = TrainState(np.uint32(3), {f"w{n}": np.full(999, n * 1.0) for n in range(200)}, [], ())
    state, folder = jax.device_put(many), storage.at(bucket / NAME)
    PendingSave(state, trees.get_shape_dtype(state), SaveSettings()).write(folder, NOTE)
    assert len(folder.walk()) <= 11


def test_padding_is_left_out_of_the_checksums_and_made_anew(tmp_path):
    def shapes(rows):
        return trees.get_shape_dtype(tree(np.uint32(0), np.zeros((rows, 48), "f4"), *others))

    others = VALUES.mdl_vars["params"]["scale"], np.int32(0)
    PendingSave(placed(), shapes(61), SaveSettings()).write(storage.at(tmp_path / NAME), NOTE)
    stored = restoring.StoredCheckpoint(tmp_path / NAME)
    state = restoring.read_state(stored, shapes(68), mesh_of(4, 1), SPECS, shapes(61))
    found = np.asarray(state.mdl_vars["params"]["w"])
    assert (found[:61] == VALUES.mdl_vars["params"]["w"][:61]).all() and not found[64:].any()
    with pytest.raises(restoring.UnreadableError, match=r"\[61, 48\], not \[60, 48\]"):
        restoring.read_state(stored, shapes(60), mesh_of(4, 1), SPECS, shapes(60))


@pytest.mark.short
@pytest.mark.parametrize("layout", list(CheckpointLayout))
def test_stock_checkpoints_are_read_from_a_bucket_and_called_unverified(
    layout, bucket, tmp_path, caplog
):
    kind = CheckpointType.FLAX if layout is CheckpointLayout.FLAX else CheckpointType.GDA
    options = {"checkpoint_type": kind, "tensorstore_use_ocdbt": layout is CheckpointLayout.OCDBT}
    checkpoints.save_checkpoint(placed(), tmp_path, **options)
    step, checkpoint = checkpoint_files.find_checkpoint(bucket.upload(tmp_path, "stock"))
    assert (step, restoring.StoredCheckpoint(checkpoint).layout) == (3, layout)
    assert_whole(read(checkpoint))
    assert "its values are not verified" in caplog.text


def test_missing_chunks_are_found_without_any_checksum(tmp_path):
    checkpoints.save_checkpoint(placed(), tmp_path, checkpoint_type=CheckpointType.GDA)
    for chunk in sorted(tmp_path.glob("*/state/mdl_vars*.w/[0-9]*"))[:2]:
        chunk.unlink()
    with pytest.raises(restoring.UnreadableError, match=r"2 of the 4 chunks of mdl_vars.params.w"):
        read(tmp_path / NAME)
    pax_patches.verify_every_restore()
    with pytest.raises(InputError, match="2 of the 4 chunks"):  # as `paxml.main --mode=eval` reads
        checkpoints.restore_checkpoint(SHAPES, tmp_path, mesh_of(2, 2), CheckpointType.GDA, SPECS)


@pytest.mark.parametrize("where", ["disk", "bucket"])
@pytest.mark.parametrize("layout", ON_A_MESH)
def test_no_damage_to_any_file_gives_other_values(layout, where, bucket, tmp_path):
    bucket.set(seconds_between_writes=0)
    checkpoint, found = save(bucket / "job" if where == "bucket" else tmp_path, layout), 0
    for name, content in contents(checkpoint / "state").items():
        file, middle = checkpoint / "state" / name, len(content) // 2
        flipped = bytes(byte ^ 4 * (at == middle) for at, byte in enumerate(content))
        for damaged in (None, content[:middle], flipped):
            file.delete() if damaged is None else file.write(damaged)
            try:
                assert_whole(read(checkpoint))
            except restoring.UnreadableError:
                found += 1
        file.write(content)
    assert found >= 6


@pytest.mark.parametrize("pattern", ["note.json", "manifest.ocdbt", "process_0/d/", "prefix="])
@pytest.mark.parametrize(
    ("status", "kind"),
    [
        (503, storage.UnavailableError),
        (429, storage.UnavailableError),
        (403, storage.ForbiddenError),
    ],
)
def test_a_failing_bucket_is_never_taken_for_damage(bucket, monkeypatch, pattern, status, kind):
    checkpoint = save(bucket / "job")
    monkeypatch.setenv(retrying.VARIABLE, "0")
    bucket.fail(status, pattern)
    with pytest.raises(kind):
        read(checkpoint)


def test_weights_that_are_not_finite_leave_no_checkpoint(tmp_path):
    save(
        tmp_path,
        values=VALUES.replace(mdl_vars=jax.tree.map(lambda x: x * np.nan, VALUES.mdl_vars)),
    )
    assert list((tmp_path / "checkpoints").iterdir()) == []


@pytest.mark.parametrize("work", ["save", "delete", "set aside"])
def test_work_cut_short_at_any_write_leaves_a_whole_checkpoint_or_none(bucket, work):
    bucket.set(seconds_between_writes=0)
    for writes in itertools.count():
        job = checkpoint_files.CheckpointFiles(folder := bucket / f"job{writes}")
        checkpoint = None if work == "save" else save(folder)
        bucket.fail(403, "^(POST|DELETE)", skip=writes)
        try:
            {"save": save, "delete": checkpoint_files.delete, "set aside": job.set_aside}[work](
                {"save": folder, "delete": checkpoint, "set aside": 3}[work]
            )
            break
        except storage.ForbiddenError:
            bucket.heal()
        counted = job.steps()
        job.drop_unfinished()
        assert job.steps() == counted
        assert len(job.folder.children()) == len(counted)
        if counted or work == "set aside":
            assert_whole(read(counted.get(3) or f"{folder}/set-aside/{NAME}-1/{NAME}"))
    assert writes > 8


def test_only_what_we_left_unfinished_is_deleted(bucket, tmp_path):
    whole = save(tmp_path)
    (whole / checkpoint_files.COMMIT_FILE).delete()
    shutil.copytree(whole, tmp_path / "checkpoints/checkpoint_00000005.orbax-checkpoint-tmp-17")
    shutil.copytree(whole, tmp_path / "checkpoints/checkpoint_00000007")
    (storage.at(tmp_path) / "checkpoints/checkpoint_00000007/unfinished/host-0").write(b"")
    for folder in (bucket.upload(tmp_path, "job"), tmp_path):
        (job := checkpoint_files.CheckpointFiles(folder)).drop_unfinished()
        assert list(job.steps()) == [3]
        assert sorted(job.folder.children()) == [
            NAME,
            "checkpoint_00000005.orbax-checkpoint-tmp-17",
        ]


def test_pruning_keeps_milestones_of_earlier_settings_and_all_that_is_not_ours(tmp_path):
    notes = dict.fromkeys(range(8), NOTE)
    notes[1] = dataclasses.replace(NOTE, run_id="another's")
    notes[3] = dataclasses.replace(NOTE, is_milestone=True)
    for step, note in notes.items():
        save(tmp_path, name=f"checkpoint_{step:08}", note=note)
    job = checkpoint_files.CheckpointFiles(tmp_path)
    Pruner(job, "ours", RetentionPolicy(1, 12 * 3600, milestone_steps=4), None).prune(6)
    assert list(job.steps()) == [0, 1, 3, 4, 6, 7]
    assert len(job.folder.children()) == 6


def test_a_deletion_that_failed_half_way_is_finished_at_the_next_save(bucket):
    bucket.set(seconds_between_writes=0)
    for step in (1, 2):
        save(bucket / "job", name=f"checkpoint_{step:08}")
    job = checkpoint_files.CheckpointFiles(bucket / "job")
    pruner = Pruner(job, "ours", RetentionPolicy(1, None, None), None)
    bucket.fail(403, "DELETE", skip=3)
    with pytest.raises(storage.ForbiddenError):
        pruner.prune(2)
    bucket.heal()
    pruner.prune(2)
    assert list(job.folder.children()) == ["checkpoint_00000002"]


def test_a_run_that_lost_its_folder_leaves_its_successors_checkpoint_alone(bucket, monkeypatch):
    bucket.set(seconds_between_writes=0)
    held = lock.FolderLock(bucket / "job")
    storage.at(bucket / f"job/{lock.LEASE_FILE}").write(b"the successor's")
    before = contents(checkpoint := save(bucket / "job"))
    monkeypatch.setattr(lock, "LEASE_SECONDS", 0)  # as after a long outage
    with pytest.raises(storage.ConflictError, match="took over"):
        PendingSave(placed(), SHAPES, SaveSettings(lock=held)).write(checkpoint, NOTE)
    held.release()
    assert contents(checkpoint) == before
