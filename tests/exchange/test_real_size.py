"""What lets a large model through: parts, slabs and shards, here with limits of a few bytes."""

import json

import jax
import ml_dtypes
import numpy as np
import pytest
from bucket import contents
from exchanging import (
    LLAMA,
    config_of,
    exported,
    imported,
    logits,
    random_tensors,
    stored,
    write_case,
    write_model,
)
from helpers import TINY, invoke, make, train
from hf_cases import IDS
from paxml.checkpoint_types import CheckpointType
from paxml.train_states import TrainState
from praxis import trees
from safetensors.numpy import load_file

import paxml_exps
from paxml_exps import storage
from paxml_exps.errors import InputError
from paxml_exps.exchange.hf import export_options, exporting, hf_config, hf_weights, tensor_files
from paxml_exps.exchange.hf.families import FAMILIES
from paxml_exps.formats import checkpoint_files
from paxml_exps.lookup.entries import Catalog
from paxml_exps.params import smol
from paxml_exps.training import pax_patches
from paxml_exps.training.checkpoints import piecewise, restoring

TENSORS = random_tensors(LLAMA, ml_dtypes.bfloat16)


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    for name, size in {"CHUNK_BYTES": 1000, "PART_BYTES": 20_000, "SLAB_BYTES": 100}.items():
        monkeypatch.setattr(piecewise, name, size)
    monkeypatch.setattr(tensor_files, "_BYTES_A_REQUEST", 5000)


def in_shards(folder):
    files = json.loads((folder / tensor_files.INDEX).read_text())["weight_map"]
    return {name: load_file(folder / file)[name] for name, file in files.items()}


def test_a_model_goes_from_a_bucket_to_shards_in_a_bucket(bucket, tmp_path):
    model = bucket.upload(write_model(tmp_path / "model", LLAMA, TENSORS, shards=2), "model")
    run = paxml_exps.import_hf(model, bucket / "job")
    assert any("ocdbt.process_2/" in name for name in contents(bucket / "job"))
    done = run.export_hf(bucket / "out", dtype="bfloat16", max_shard_size="9KB")
    assert done.params == sum(tensor.size for tensor in TENSORS.values())
    np.testing.assert_equal(in_shards(out := bucket.download("out", tmp_path / "out")), TENSORS)
    shards = [load_file(file) for file in out.glob("model-*-of-*.safetensors")]
    assert all(sum(t.nbytes for t in shard.values()) <= 9000 for shard in shards)
    assert config_of(out)["torch_dtype"] == "bfloat16"
    assert not list(out.glob(".*"))


def test_a_checkpoint_in_parts_is_read_on_a_mesh_and_by_stock_pax(tmp_path):
    values = np.arange(2 * 3 * 100 * 20, dtype=np.float32).reshape(2, 3, 100, 20)
    state = TrainState(np.zeros((), np.uint32), {"w": values}, [], ())
    shapes, blocks = trees.get_shape_dtype(state), values.reshape(6, 100, 20)
    checkpoint = storage.at(tmp_path) / "checkpoint_00000000"
    note = checkpoint_files.CheckpointRecord(0, "", "", {})
    assert piecewise.SaveInParts(shapes, [[state.step], blocks]).write(checkpoint, note)
    mesh, split = jax.sharding.Mesh(jax.devices(), "all"), jax.sharding.PartitionSpec
    specs = TrainState(split(), {"w": split(None, None, "all")}, [], ())
    ours = restoring.read_state(restoring.StoredCheckpoint(checkpoint), shapes, mesh, specs, shapes)
    stock = pax_patches.stock_restore(
        shapes,
        str(tmp_path),
        mesh,
        CheckpointType.GDA,
        state_specs=specs,
        tensorstore_use_ocdbt=True,
    )
    for found in (ours, stock):
        np.testing.assert_array_equal(found.mdl_vars["w"], values)


def test_a_bad_tensor_that_comes_late_leaves_nothing_in_a_bucket(bucket, tmp_path):
    bucket.set(seconds_between_writes=0)
    bad = {"model.layers.2.self_attn.v_proj.weight": np.full((8, 16), np.nan)}
    with pytest.raises(InputError, match="not finite"):
        imported(write_model(tmp_path / "model", LLAMA, TENSORS | bad), bucket / "job")
    assert bucket.requests("POST.*ocdbt")
    assert contents(bucket / "job") == {}


def test_an_export_of_other_weights_than_were_saved_leaves_nothing(tmp_path):
    job = imported(write_model(tmp_path / "model", LLAMA, TENSORS), tmp_path / "job")
    [file] = job.glob(f"checkpoints/*/{checkpoint_files.NOTE_FILE}")
    note = json.loads(file.read_text())
    note["arrays"][name := max(n for n in note["arrays"] if "x_layers" in n)]["sum"] ^= 1
    file.write_text(json.dumps(note))
    with pytest.raises(InputError, match=f"not those that were saved .{name}"):
        exported(job, tmp_path / "out")
    assert {path.name for path in tmp_path.iterdir()} == {"model", "job"}


@pytest.mark.slow
def test_slabs_of_a_padded_mesh_give_the_weights_that_the_trainer_reads(corpus, tmp_path):
    settings = {**TINY, **corpus.on_store(), "NUM_KV_HEADS": None, "VOCAB_SIZE": 201}
    settings.update(ICI_MESH_SHAPE=[1, 2, 2], PERCORE_BATCH_SIZE=1, OPTIMIZER="adamw")
    settings.update(NUM_LAYERS=4, SLIDING_WINDOW=3, WINDOW_PATTERN="LG", NUM_TRAIN_STEPS=1)
    settings.update(QK_NORM=True, COMBINE_QKV=True, ATTEN_LOGIT_CAP=0.0, SOFTMAX_CAP_LOGITS=None)
    job = train(make(smol.SmolTiny, **settings, EVAL_INTERVAL_STEPS=0), tmp_path / "job")
    config = config_of(out := exported(job, tmp_path / "out"))
    assert config["model_type"] == "qwen3"
    ids = IDS % 200
    again = logits(imported(out, tmp_path / "again"), ids)
    np.testing.assert_allclose(again, logits(job, ids), atol=1e-5)


@pytest.mark.slow
def test_a_qwen2_that_has_learnt_an_output_bias_keeps_it(corpus, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(FAMILIES["qwen2"], "fixed", {"USE_BIAS": True})  # as in release 0.3.0
    base, store = (
        imported(write_case(tmp_path / "model", "qwen2"), tmp_path / "base"),
        tmp_path / "s",
    )
    monkeypatch.undo()
    tokenizer = base / "tokenizer.json"
    assert invoke("data", "prepare", corpus.json, "--out", store, "--tokenizer", tokenizer)[0] == 0
    sets = [f"DATA={store}", "MAX_SEQ_LEN=8", "NUM_TRAIN_STEPS=2", "EVAL_INTERVAL_STEPS=0"]
    entry = Catalog().find(str(base), [*sets, "ICI_MESH_SHAPE=[1, 2, 2]", "PERCORE_BATCH_SIZE=1"])
    out = exported(tuned := train(entry.load(), tmp_path / "tuned"), tmp_path / "out")
    assert "which qwen2 lacks, so it is a vaultgemma" in caplog.text
    decoder, tensors = hf_config.read(config_of(out), "it"), load_file(out / "model.safetensors")
    name = "1.self_attention.post.b"
    found = dict(hf_weights.ToPax(decoder, "vaultgemma", tensors, "it"))
    assert found[name].any()
    np.testing.assert_equal(found[name], exporting.read_weights(*stored(tuned))[name])


def test_a_value_that_the_dtype_cannot_hold_is_refused(tmp_path):
    with pytest.raises(InputError, match="big has values that float16 cannot hold"):
        list(
            tensor_files.write(
                tmp_path, {"big": (1,)}, lambda _: np.float32([1e5]), np.dtype("f2"), 9
            )
        )


def test_a_file_that_ends_within_a_tensor_is_refused_before_any_is_read(tmp_path):
    file = write_model(tmp_path / "model", LLAMA, TENSORS) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-2])
    with pytest.raises(InputError, match="cut short"):
        tensor_files.Tensors([file])


def test_a_shards_size_is_bytes_or_has_a_unit():
    sizes = [export_options.shard_bytes(size) for size in (7, "7", "1.5kB", "2 GiB")]
    assert sizes == [7, 7, 1500, 2**31]
    for size in (0, "-1", "lots", "5G", None):
        with pytest.raises(InputError, match="such as 500MB"):
            export_options.shard_bytes(size)


def test_an_added_token_without_an_embedding_is_left_out(tmp_path, caplog):
    tensors = {name: t[:256] if len(t) == 260 else t for name, t in TENSORS.items()}
    job = imported(
        write_model(tmp_path / "m", LLAMA | {"vocab_size": 256}, tensors), tmp_path / "j"
    )
    assert "no embedding for: '<|endoftext|>'" in caplog.text
    assert json.loads((job / "tokenizer.json").read_text())["added_tokens"] == []
