import pytest
from helpers import SPECS

from paxml_exps.catalog import checks


@pytest.mark.parametrize(
    ("experiment", "changes", "said"),
    [
        ("LmCloudSpmdTest", {"VOCAB_SIZE": 1}, "always 0"),
        ("LmCloudSpmdTest", {"MODEL_DIMS": 1, "DIMS_PER_HEAD": 1}, "a single number"),
        ("C4SpmdGpt3Tiny", {"LAYERNORM_EPSILON": 0}, "0 / 0"),
        ("C4SpmdGpt3Tiny", {"ADAM_EPSILON": 0}, "0 / 0"),
        ("C4SpmdGpt3Tiny", {"SOFTMAX_CAP_LOGITS": -1}, "caps the logits at 1"),
        ("C4SpmdGpt3Tiny", {"DEFAULT_TOKENIZER": "t5", "DATA": "demo"}, "has no effect"),
        ("C4SpmdGpt3Tiny", {"NUM_TRAIN_EPOCHS": 2, "NUM_TRAIN_STEPS": 300}, "has no effect"),
        ("SmolTiny", {"REPEAT_PREFIX_SEP": "_"}, "has no effect"),
        ("C4SpmdGpt3Tiny", {"ACTIVATION_CLS": 0.5}, "must be one of"),
    ],
)
def test_what_the_search_of_all_attributes_found(experiment, changes, said):
    findings = checks.check(SPECS[experiment].overridden(changes))
    assert any(each.attribute == next(iter(changes)) and said in each.message for each in findings)
