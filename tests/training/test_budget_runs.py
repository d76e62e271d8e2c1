"""Real runs whose length and batch are given in tokens."""

import pytest
from helpers import TINY_GPT, forked, metrics, run_record, validations

import paxml_exps as px
from paxml_exps.formats import job_folder

pytestmark = pytest.mark.families

A_STEP = 8 * TINY_GPT["MAX_SEQ_LEN"]


def tokens_trained(job):
    read = run_record(job)["input"]
    return metrics(job, "loss")[-1]["step"] * read["global_batch"] * read["seq_len"]


def test_a_budget_holds_under_plain_pax_and_through_a_resume_a_branch_and_eval(
    tmp_path, corpus, monkeypatch
):
    settings = {**TINY_GPT, **corpus.on_store(), "EVAL_AT_START": False}
    settings |= {"LR_SCHEDULE": "linear_rampup_flat", "LR_LINEAR_WARMUP": 1}
    settings |= {"TRAIN_TOKENS": 3 * A_STEP, "BATCH_TOKENS": A_STEP}
    (tmp_path / "budgeted.py").write_text(
        "from paxml import experiment_registry\n"
        "from paxml_exps.params import c4\n"
        "@experiment_registry.register\n"
        "class Budgeted(c4.C4SpmdGpt3Tiny):\n"
        + "".join(f"    {name} = {value!r}\n" for name, value in settings.items())
    )
    job = tmp_path / "job"
    plain = forked("-m", "paxml.main", "--exp=budgeted.Budgeted", "--job_log_dir=job", cwd=tmp_path)
    assert plain.returncode == 0, plain.stderr[-3000:]
    assert "The run has 384 tokens, in 3 step(s)." in plain.stderr
    assert tokens_trained(job) == 3 * A_STEP
    assert run_record(job)["attributes"]["GRADIENT_ACCUMULATION_STEPS"] == 2

    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    one = px.find("budgeted.Budgeted", ICI_MESH_SHAPE=[1, 4, 1])  # which needs only one pass
    one.run(job, tokens=5 * A_STEP)
    assert tokens_trained(job) == 5 * A_STEP
    score = px.open_run(job, PERCORE_BATCH_SIZE=64).evaluate()  # which is more than the budget
    assert score.eval_log_pplx == pytest.approx(validations(job)[-1]["eval_log_pplx"], abs=1e-5)

    doubled = {"tokens": 11 * A_STEP, "batch_tokens": 2 * A_STEP}  # 5 steps of one and 3 of two
    with pytest.raises(px.InputError, match="--steps 8"):
        one.run(tmp_path / "other", branch_from=job, **doubled)
    with pytest.raises(px.InputError, match="--steps 8"):
        one.run(job, accept_changes=True, **doubled)
    carried = px.find("budgeted.Budgeted", ICI_MESH_SHAPE=[1, 4, 1], INITIAL_CHECKPOINT=str(job))
    with pytest.raises(px.InputError, match="--steps 8"):
        carried.run(tmp_path / "other", **doubled)
    cooling = {"LR_SCHEDULE": "linear_rampup_linear_decay", "LR_LINEAR_DECAY_START": 5}
    px.find("budgeted.Budgeted", ICI_MESH_SHAPE=[1, 4, 1], **cooling).run(
        cooled := tmp_path / "cooled", branch_from=job, tokens=8 * A_STEP
    )
    assert tokens_trained(cooled) == 8 * A_STEP
    assert run_record(cooled)["attributes"]["LR_LINEAR_DECAY_END"] == 8

    in_steps = px.find("budgeted.Budgeted", ICI_MESH_SHAPE=[1, 4, 1], TRAIN_TOKENS=None)
    in_steps.run(job, steps=8, batch_tokens=2 * A_STEP, accept_changes=True)
    assert job_folder.read_typed(job).tokens_at(8) == 11 * A_STEP
    with pytest.raises(px.InputError, match="--steps 13"):
        one.run(job, tokens=21 * A_STEP, batch_tokens=2 * A_STEP)
