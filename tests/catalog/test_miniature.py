import pytest
from helpers import SPECS

from paxml_exps.catalog import checks, figures, miniature

KEPT = ("FPROP_DTYPE", "CHECKPOINT_POLICY", "USE_REPEATED_LAYER", "STREAM_IO", "LR_SCHEDULE")
VARIANTS = [
    ("C4SpmdAdam", {"PERCORE_BATCH_SIZE": 1.5, "PERCORE_EVAL_BATCH_SIZE": 0.25}),
    ("C4SpmdAdam", {"DCN_MESH_SHAPE": [3, 2, 1]}),
    ("C4SpmdPipelineAdam", {"MICROBATCH_SIZE": None, "NUM_MICROBATCHES": 2, "STREAM_IO": True}),
    ("C4SpmdPipelineAdam", {"DCN_MESH_SHAPE": [3, 1, 1, 1], "NUM_STAGES": 6, "CIRCULAR_REPEAT": 2}),
    ("LmCloudSpmdPipeline175B", {"CIRCULAR_REPEAT": 3, "USE_REPEATED_LAYER": True}),
]


def structure(spec):
    mesh, get = figures.derive(spec).mesh, spec.attributes.get
    batches = [get(name) for name in ("PERCORE_BATCH_SIZE", "PERCORE_EVAL_BATCH_SIZE")]
    return {
        "axes": mesh and [size > 1 for size in (*mesh.ici, *mesh.dcn)],
        "pipeline": [get(name, 1) > 1 for name in ("NUM_STAGES", "CIRCULAR_REPEAT")],
        "batches": [each and (each < 1, each % 1 > 0) for each in batches],
        **{name: get(name) for name in KEPT},
    }


@pytest.mark.parametrize(("name", "overrides"), [*((name, {}) for name in SPECS), *VARIANTS])
def test_a_miniature_is_small_and_valid_and_keeps_the_structure(name, overrides):
    spec = SPECS[name].overridden(overrides)
    small = spec.overridden(miniature.shrink(spec))
    assert checks.errors_in(checks.check(small)) == []
    assert structure(small) == structure(spec)
    derived = figures.derive(small)
    assert derived.params < 200_000
    assert derived.pipeline is None or derived.pipeline.microbatches > 1


def test_given_data_and_its_tokenizer_are_used(corpus):
    spec = SPECS["C4SpmdGpt3L16AdamOrgHP"].overridden(corpus.settings())
    changes = miniature.shrink(spec)
    assert "DATA" not in changes
    assert changes["VOCAB_SIZE"] == 201  # padded over mdl, as the original's is
