import pytest
from helpers import ROOT, SPECS

from tools import published
from tools.evidence import Case, read_cases
from tools.planning_page import planning_results

RESULTS = ROOT / "benchmarks/planning"


def plan(name="C4Spmd16BAdam32Replicas", target="v4-64", slices=1, **overrides):
    return Case(name, target, slices, overrides).estimate()


def test_memory_is_within_15_percent_of_the_compilers_on_held_out_cases():
    cases = read_cases(RESULTS / "held_out.jsonl")
    assert len(cases) >= 15
    assert sum(abs(case.error()) <= 0.15 for case in cases) >= 0.9 * len(cases)
    assert len({case.where.chip for case in cases}) >= 4
    seen = [(c.spec.attributes, c.where) for c in read_cases(RESULTS / "calibration.jsonl")]
    assert not [case for case in cases if (case.spec.attributes, case.where) in seen]


def test_mfu_is_within_3_points_of_paxs_runs_and_in_their_order():
    found = [row.case.estimate().mfu_palm for row in published.PAX]
    assert found == pytest.approx([row.mfu for row in published.PAX], abs=0.03)
    assert found == sorted(found)


@pytest.mark.parametrize("length", [2048, 131_072, 2**22])
def test_mfu_counts_the_causal_half_of_attention(length):
    found = plan("LmCloudSpmd2B", "v4-8", ATTENTION="flash", MAX_SEQ_LEN=length)
    weights, attention = 6 * (18 * 12 * 3072 + 32_000) * 3072, 12 * 18 * 3072 * length
    per_flop = found.tokens_per_second / (4 * 275e12)
    assert found.flat()["mfu"] == pytest.approx(per_flop * (weights + attention / 2))
    assert found.flat()["mfu_palm"] == pytest.approx(per_flop * (weights + attention))
    assert found.mfu < 0.83


def test_the_state_is_the_compilers():
    """But for biases and norms, which `plan` leaves out: up to 4.3% on a wide mesh."""
    for case in read_cases(RESULTS / "catalogue.jsonl"):
        ours, theirs = case.estimate().hbm_parts, case.compiled.hbm_parts
        for part in ("weights", "optimizer"):
            assert ours[part] == pytest.approx(theirs[part], rel=0.05, abs=2**20), case.experiment


def test_the_page_of_results_is_fresh():
    page = (ROOT / "docs/planning-results.md").read_text()
    assert page == planning_results(RESULTS), "Run `make generated`."
    with_mesh = [name for name in SPECS if not name.startswith("LmCloudTransformer")]
    assert [name for name in with_mesh if f"| {name} |" not in page] == []


def test_the_run_follows_from_the_step():
    found = plan(NUM_TRAIN_STEPS=86_400)
    assert found.days == pytest.approx(found.step_seconds)
    assert found.chip_hours == pytest.approx(found.days * 24 * 32)
    assert found.tokens_per_second * found.step_seconds == pytest.approx(512 * 1024)


def test_keeping_more_trades_memory_for_recomputation():
    policies = ("SAVE_NOTHING", "SAVE_OUT_PROJ", "SAVE_DOT_EXCEPT_LOGITS", "SAVE_EVERYTHING")
    plans = [plan(CHECKPOINT_POLICY=policy) for policy in policies]
    sizes, again = [p.hbm_bytes for p in plans], [p.step_parts["recompute"] for p in plans]
    assert sizes == sorted(set(sizes))
    assert again == sorted(set(again), reverse=True)
    assert again[-1] == 0


@pytest.mark.parametrize(("attention", "least", "most"), [("plain", 3.5, 4), ("flash", 1.8, 2)])
def test_only_plain_attention_grows_with_the_square_of_the_length(attention, least, most):
    short, long = (plan(ATTENTION=attention, MAX_SEQ_LEN=n).hbm_parts for n in (16_384, 32_768))
    assert least < long["one layer"] / short["one layer"] <= most


def test_a_chunked_loss_frees_the_logits():
    settings = {"VOCAB_SIZE": 512_000, "ATTENTION": "flash"}
    logits = 32 * 1024 * 256_000 * 2
    assert plan(**settings).hbm_parts["loss"] > logits
    assert plan(**settings, LOSS_CHUNK_TOKENS=1024).hbm_parts["loss"] < logits * 2 / 3


def test_accumulation_trades_activations_for_a_float32_sum():
    whole, parts = plan(), plan(GRADIENT_ACCUMULATION_STEPS=4, PERCORE_BATCH_SIZE=4)
    assert parts.work.batch == whole.work.batch
    assert parts.hbm_parts["activations"] == whole.hbm_parts["activations"] / 4
    assert parts.hbm_parts["gradients"] >= whole.hbm_parts["gradients"] + whole.hbm_parts["weights"]
    assert whole.step_seconds < parts.step_seconds < 1.1 * whole.step_seconds


def test_only_slices_use_the_dcn_and_only_pipelines_have_a_bubble():
    alone = plan("LmCloudSpmd2B", "v4-8").step_parts
    replicas = plan("LmCloudSpmdMultislice2B", "v4-8", 2).step_parts
    stages = plan("LmCloudSpmdPipelineMultislice2B", "v4-8", 2)
    assert alone["dcn"] == alone["bubble"] == replicas["bubble"] == 0
    assert replicas["dcn"] == pytest.approx(2.14e9 * 2 / 25e9, rel=0.01)  # half of it, twice
    assert stages.step_parts["bubble"] / stages.step_seconds == pytest.approx(1 / 33, rel=0.15)


def test_a_pipelines_microbatches_are_those_of_one_pass():
    found = plan("LmCloudSpmdPipelineMultislice2B", "v4-8", 2, GRADIENT_ACCUMULATION_STEPS=3)
    assert (found.work.batch, found.work.layout.pipeline.microbatches) == (3 * 128, 32)
