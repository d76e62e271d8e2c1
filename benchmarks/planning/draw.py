"""Random configurations, of about the size that people run on each slice.

It uses nothing of `plan`, so what it draws does not depend on the model that it tests.
"""

import math
import random
from collections.abc import Iterator
from typing import Any

from paxml_exps.catalog import checks, index
from paxml_exps.planning.hardware import CHIPS, Target, slice_with

_POLICIES = (
    *["SAVE_NOTHING"] * 4,
    *("SAVE_CONTEXT", "SAVE_CONTEXT_AND_OUT_PROJ", "SAVE_QKV_OUT_PROJ", "SAVE_OUT_PROJ"),
    *("SAVE_DOT_FOR_MLPERF_200B", "SAVE_DOT_EXCEPT_LOGITS_FFN1", "SAVE_DOT_WITH_NO_BATCH_DIM"),
)
_TURNS = (*["v4", "v5e", "v5p", "v6e"] * 3, "tpu7x")  # whose compiler takes ten times as long
_BASES = {
    False: ("C4Spmd1BAdam4Replicas", "C4SpmdGpt3L16AdamOrgHP"),
    True: ("LmCloudSpmdPipelineMultislice2B", "C4SpmdPipelineGpt3SmallAdam8Replicas"),
}


def _settings(rng: random.Random, target: Target, *, pipelined: bool) -> dict[str, Any]:
    width = rng.choice([1024, 2048, 3072, 4096, 6144, 8192, 12288])
    stages = rng.choice([2, 4]) if pipelined else 1
    mdl, replica = rng.choice([1, 1, 2, 4, 8]), rng.choice([1, 1, 1, 2])
    data = target.devices_per_slice // (stages * mdl * replica)
    settings = {
        "NUM_LAYERS": rng.choice([8, 16, 24, 32, 48]),
        "MODEL_DIMS": width,
        "HIDDEN_DIMS": 4 * width,
        "NUM_HEADS": width // 128,
        "MAX_SEQ_LEN": rng.choice([512, 1024, 2048, 2048, 4096, 8192]),
        "VOCAB_SIZE": rng.choice([51_200, 51_200, 65_536, 128_000]),
        "FPROP_DTYPE": rng.choice(["bfloat16"] * 5 + ["float32"]),
        "USE_REPEATED_LAYER": True,
        "CHECKPOINT_POLICY": rng.choice(_POLICIES),
        "ATTENTION": rng.choice(["plain", "flash"]),
        "LOSS_CHUNK_TOKENS": rng.choice([None, None, 1024, 4096]),
        "PERCORE_BATCH_SIZE": rng.choice([1, 2, 4, 8, 16]),
        "ICI_MESH_SHAPE": [replica, data, mdl],
        "DCN_MESH_SHAPE": [target.slices, 1, 1],
    }
    if pipelined:
        settings |= {
            "NUM_STAGES": stages,
            "ICI_MESH_SHAPE": [stages, replica, data, mdl],
            "DCN_MESH_SHAPE": [1, target.slices, 1, 1],
            "MICROBATCH_SIZE": target.slices * replica * data * rng.choice([1, 2]),
            "STREAM_IO": rng.choice([True, True, False]),
            "CIRCULAR_REPEAT": rng.choice([1, 1, 2]),
        }
    elif rng.random() < 0.12:  # unrolled layers compile slowly, so there are few of them
        policy = rng.choice(["SAVE_EVERYTHING", settings["CHECKPOINT_POLICY"]])
        settings |= {"USE_REPEATED_LAYER": False, "NUM_LAYERS": 4, "CHECKPOINT_POLICY": policy}
    return settings


def _is_sensible(s: dict[str, Any], target: Target) -> bool:
    """By a rule of thumb, it needs between a seventh of a device's HBM and all of it."""
    ici, width, layers = s["ICI_MESH_SHAPE"], s["MODEL_DIMS"], s["NUM_LAYERS"]
    if math.prod(ici) != target.devices_per_slice:
        return False
    state = 16 * 12 * layers * width**2 * ici[-3] / target.devices_per_slice
    tokens = s["PERCORE_BATCH_SIZE"] * s["MAX_SEQ_LEN"]
    kept = 1 if s["CHECKPOINT_POLICY"] == "SAVE_NOTHING" else 6
    scores = 12 * s["NUM_HEADS"] * s["MAX_SEQ_LEN"] * (s["ATTENTION"] == "plain")
    logits = 0 if s["LOSS_CHUNK_TOKENS"] else 4 * s["VOCAB_SIZE"]
    activations = tokens * (2 * width * (kept * layers + 20) + max(scores, logits))
    return 1 / 7 < (state + activations) / target.chip.usable_bytes < 1


def configurations(seed: int, *, accumulate: float = 0.15) -> Iterator[dict[str, Any]]:
    """Endless. The generations take turns, and every seventh has a pipeline."""
    rng, specs, count = random.Random(seed), {s.name: s for s in index.built_in()}, 0
    while True:
        chip, pipelined = CHIPS[_TURNS[count % len(_TURNS)]], count % 7 == 6
        one = slice_with(chip, rng.choice([4, 8, 16, 32, 64, 128, 256]))
        if one is None:
            continue
        target = Target(chip, one.shape, rng.choice([1] * 7 + [2]))
        name = rng.choice(_BASES[pipelined])
        settings = _settings(rng, target, pipelined=pipelined)
        if rng.random() < accumulate:
            settings["GRADIENT_ACCUMULATION_STEPS"] = rng.choice([2, 4])
        if not _is_sensible(settings, target):
            continue
        if checks.check_structure(specs[name].overridden(settings)):
            continue
        before = specs[name].attributes
        overrides = {key: value for key, value in settings.items() if value != before.get(key)}
        count += 1
        yield {
            "experiment": name,
            "target": target.name,
            "slices": target.slices,
            "overrides": overrides,
        }
