"""Exporting to Megatron, and running the script against a torchrun that only takes notes."""

import json
import os
import subprocess
import sys

from helpers import SPECS, invoke

from paxml_exps.catalog.spec import Trait

REFUSED = [name for name, spec in SPECS.items() if spec.path.split(".")[2] in ("today", "deepseek")]
TRANSFORMERS = [
    name for name, spec in SPECS.items() if spec.has(Trait.TRANSFORMER) and name not in REFUSED
]
_TORCHRUN = f"""#!{sys.executable} -IS
import json, os, sys
print(json.dumps({{"command": ["torchrun", *sys.argv[1:]], "environment": dict(os.environ)}}))
"""


def exported(*arguments):
    status, said = invoke("export", "megatron", "--json", *arguments)
    assert status == 0, said
    return json.loads(said)


def script(folder, *arguments):
    path = folder / "train.sh"
    path.unlink(missing_ok=True)
    status, said = invoke("export", "megatron", "--out", path, *arguments)
    assert status == 0, said
    assert "What differs from Pax" in said
    return path


def started_by(path, **variables):
    """The command that the script starts, and its environment."""
    torchrun = path.with_name("torchrun")
    torchrun.write_text(_TORCHRUN)
    torchrun.chmod(0o755)
    environment = {"PATH": f"{path.parent}:{os.defpath}", **variables}
    return json.loads(subprocess.check_output([path], env=environment, cwd=path.parent))


def sets(**values):
    return [word for name, value in values.items() for word in ("--set", f"{name}={value!r}")]


# Each changes the model, the layout or the schedule in a way that no catalogue experiment does.
VARIANTS = {
    "gated": ["C4SpmdGpt3Tiny", *sets(USE_GATED_ACTIVATION=True, SEPARATE_EMBEDDING=True)],
    "primer": [
        "C4SpmdAdam",
        *sets(NORM_POLICY="primer_hybrid", ENABLE_DCONV=True, ACTIVATION_CLS="SquaredReLU"),
    ],
    "relative": ["LmCloudSpmdTest", *sets(RELATIVE_BIAS=True, DROPOUT_PROB=0.1)],
    "xl": ["LmCloudTransformerAdamTest", *sets(REL_POS_EMB_DIM=64, USE_BIAS=True)],
    "rotary": ["C4SpmdGpt3Tiny", *sets(USE_ROTARY_POSITION_EMB=True, USE_BIAS=False)],
    "fp8": ["LmCloudSpmd2B", *sets(USE_FP8=True)],
    "padded": ["C4SpmdAdam", *sets(VOCAB_SIZE=32_001, SEPARATE_EMBEDDING=True)],
    "llama-biased": ["SmolTiny", *sets(USE_BIAS=True, SEPARATE_EMBEDDING=True)],
    "llama-no-positions": ["SmolTiny", *sets(USE_ROTARY_POSITION_EMB=False, NUM_KV_HEADS=None)],
    "llama-sharded": ["SmolTiny", *sets(ICI_MESH_SHAPE=[2, 2, 4], GRADIENT_ACCUMULATION_STEPS=2)],
    "plateau": ["C4SpmdGpt3Tiny", *sets(LR_COS_WARMUP=10, LR_COS_DECAY_START=100)],
    "linear-plateau": ["SmolTiny", *sets(LR_LINEAR_DECAY_START=200, LR_LINEAR_MAX=2.0)],
    "flat": ["SmolTiny", *sets(SCHEDULE_FREE=True, OPTIMIZER="caspr"), "--steps", 10],
    "validation": [
        "C4SpmdAdam",
        *sets(EVAL_STEPS=3, PERCORE_EVAL_BATCH_SIZE=2, WANDB_PROJECT="-p", RANDOM_SEED=0),
    ],
    "smaller-cluster": [
        *("C4SpmdPipelineGpt3AdamMLPerfHPBS1p5k768Replicas", "--nnodes", 16),
        *("--nproc-per-node", 8, "--tensor-model-parallel-size", 8),
    ],
    "every-option": [
        *("C4SpmdGpt3L16AdamOrgHP", "--nproc-per-node", 4, "--nnodes", 4, "--node-rank", 3),
        *("--master-addr", "head", "--master-port", 6000, "--tensor-model-parallel-size", 2),
        *("--pipeline-model-parallel-size", 2, "--micro-batch-size", 4, "--sequence-parallel"),
        *("--no-fsdp", "--distributed-backend", "gloo", "--fp16", "--loss-scale", 1024),
        *("--data-path", "my data/c4_text", "--split", "949,50,1", "--eval-iters", 7),
        *("--vocab-file", "vocab.json", "--merge-file", "merges.txt", "--save", "-out"),
        *("--load", "in", "--", "--log-throughput"),
    ],
    "full-validation": ["C4SpmdGpt3Tiny", "--data-path", "a.bin", "--data-path", "b"],
    "fraction": ["SmolTiny", "--lr-warmup-fraction", 0.5],
}
CASES = {**{name: [name] for name in TRANSFORMERS}, **VARIANTS}
