"""Losses in bfloat16, against those that transformers gives in float32 and in bfloat16."""

import json

import pytest
from exchanging import TEXT, imported, write_model
from helpers import invoke
from hf_cases import gathered, saved
from precision_cases import config_of, trained_like

from paxml_exps.data import scored_rows
from paxml_exps.data.store import encoders
from paxml_exps.lookup.stored_run import find_run
from paxml_exps.training import trainer
from paxml_exps.training.evaluation import likelihood, scoring

SETTINGS = gathered("IN_BFLOAT16")
# The slow ones have no layer that another lacks.
MARKS = {"qwen3": [], **dict.fromkeys(("mistral", "qwen2", "vaultgemma"), pytest.mark.slow)}
STORY = (
    f"{TEXT} In the morning the supply boat came round the headland with flour, lamp oil and a "
    "bundle of newspapers that were already three weeks old. He read them in order, one a day, so "
    "that the world would not arrive all at once. His daughter had written to say that the roof "
    "of the school had been mended at last, and that she now taught arithmetic to forty children "
    "in a room that was built for twenty. She asked whether he would come ashore for the winter.\n"
    "\nA lighthouse lens is made of rings of glass, each of which bends the light by a slightly "
    "different angle. Together they gather most of what the lamp gives off, and send it out as a "
    "narrow beam. The lens floats in a bath of mercury, so a small weight on a chain is enough to "
    "turn it. Sailors tell one light from another by counting the seconds between its flashes, "
    "which is why the clockwork must never be allowed to run slow.\n\n"
    "def seconds_between(flashes):\n    return [b - a for a, b in zip(flashes, flashes[1:])]\n"
)


def loss_in_bfloat16(job, rows, *settings):
    trainer.prepare()
    settings = ["FPROP_DTYPE=bfloat16", f"PERCORE_BATCH_SIZE={len(rows)}", *settings]
    run = find_run(str(job), None, None, None, settings, ())
    experiment = run.entry.load()
    packed = scored_rows.pack([(ids, 1) for ids in rows], max_length=len(rows[0]), may_pack=False)
    with scoring.restored(experiment, run.step, run.checkpoint, scoring.on_one_device) as model:
        scorer = likelihood.TokenScorer(experiment, model.partitioner, "The test")
        losses, _ = scorer.token_scores(model.state, packed)
    return float(losses[packed.choices != scored_rows.UNSCORED].mean())


def assert_near(ours, theirs, floor):
    error, allowed = ours - theirs["float32"], 2 * abs(theirs["bfloat16"] - theirs["float32"])
    print(f"{ours:.4f}; transformers has {theirs['float32']:.4f} and {theirs['bfloat16']:.4f}")
    assert abs(error) <= max(allowed, floor)


@pytest.mark.parametrize(
    "family", [pytest.param(f, marks=MARKS.get(f, pytest.mark.families)) for f in SETTINGS]
)
def test_a_family_keeps_its_loss_in_bfloat16(tmp_path, family):
    model = write_model(tmp_path / "model", config_of(family), trained_like(family))
    theirs = saved()["losses"][family]
    rows = [[*bytes.fromhex(row)] for row in theirs["rows"]]
    ours = loss_in_bfloat16(imported(model, tmp_path / "job"), rows, *SETTINGS[family])
    assert_near(ours, theirs, floor=0.02)


@pytest.mark.hf
def test_a_published_model_keeps_its_loss_in_bfloat16(transformers, from_the_hub):
    job = from_the_hub(model := "HuggingFaceTB/SmolLM2-135M-Instruct")
    [ids] = encoders.load_encoder(str(job / "tokenizer.json")).encode([STORY.encode()], 1)
    theirs = transformers("losses", model, rows := [ids.tolist()])
    assert_near(loss_in_bfloat16(job, rows), theirs, floor=0.002)


def test_paxs_own_rounding_is_refused_for_imported_weights(tmp_path):
    record = {"experiment": "any", "attributes": {}, "format_version": 3, "step": 0}
    record |= {"state": "finished", "imported": {"model_type": "llama", "tokenizer": "t"}}
    (tmp_path / "run.json").write_text(json.dumps(record))
    check = "check", "C4SpmdGpt3L16AdamOrgHP", f"--set=INITIAL_WEIGHTS={tmp_path}"
    status, said = invoke(*check)
    assert status == 1 and "Use KEEP_PRECISION=True" in said
    assert "KEEP_PRECISION" not in invoke(*check, "--set=KEEP_PRECISION=True")[1]
