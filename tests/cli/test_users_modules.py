"""Looking at users' own experiments."""

import json
import os
import sys
import textwrap
import uuid

import pytest
from helpers import PROGRAM, invoke, invoke_json, look, python

from paxml_exps.cache import cache_dir
from paxml_exps.lookup import memo, purity

pytestmark = pytest.mark.families

HEADER = """\
from paxml.experiment_registry import register
from paxml_exps.params import c4, lm_cloud
"""


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Writes a module into the current folder, and returns the option that names it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    memo._installation.cache_clear()

    name = f"own_{uuid.uuid4().hex}"

    def write(text):
        (tmp_path / f"{name}.py").write_text(HEADER + textwrap.dedent(text))
        return "--module", name

    return write


def findings(*arguments):
    found = invoke_json("check", *arguments)["findings"]
    return {(f["severity"], f["attribute"]): f["message"] for f in found}


def test_unknown_attributes_are_errors_unless_the_users_code_reads_them(module):
    own = module("""
        def helper(experiment):
            return experiment.SEED

        @register
        class Own(c4.C4SpmdGpt3Tiny):
            RATIO = 3
            HIDDEN_DIMS = 64 * RATIO
            SEED = 5
            _NOTE = "private"
            MICROBATCH_SIZE = 2
            NUM_LAYRES = 3
            HIDDEN_DIM = 3  # the MLPs have it, but here it is a slip
            CHECKPOINT_POLICY = "save_dot_with_no_batch_dims"
            learning_rate = 0.1
    """)
    found = findings("Own", *own)
    assert set(found) == {
        ("error", "NUM_LAYRES"),
        ("error", "HIDDEN_DIM"),
        ("error", "learning_rate"),
        ("warning", "MICROBATCH_SIZE"),
    }
    assert "Did you mean NUM_LAYERS" in found["error", "NUM_LAYRES"]
    assert "Pipelined" in found["warning", "MICROBATCH_SIZE"]
    assert "HIDDEN_DIMS stays 192" in invoke("show", "Own", *own, "--set", "RATIO=4")[1]


def test_figures_are_exact_for_a_class_that_changes_the_model_in_code(module):
    own = module("""
        @register
        class Own(c4.C4SpmdGpt3Tiny):
            @property
            def HIDDEN_DIMS(self):
                return 2 * self.MODEL_DIMS

            def task(self):
                task_p = super().task()
                task_p.model.lm_tpl.softmax_tpl.feed_forward_tpl.has_bias = True
                task_p.train.num_train_steps = 10
                return task_p
    """)
    record = invoke_json("show", "Own", *own, "--set", "MODEL_DIMS=32")
    plain = invoke_json(
        "show", "C4SpmdGpt3Tiny", "--set", "MODEL_DIMS=32", "--set", "HIDDEN_DIMS=64"
    )
    assert record["params"] == plain["params"] + 50_304
    assert (record["attributes"]["HIDDEN_DIMS"], record["steps"]) == (64, 10)
    assert "inside the warm-up" in findings("Own", *own)["warning", "LR_COS_WARMUP"]


OVERRULING = """
    from jax import numpy as jnp
    from praxis import layers, pax_fiddle, schedules
    from paxml_exps.recipes import configs

    @register
    class Own(lm_cloud.LmCloudSpmd2B):
        HIDDEN_DIMS = 1024

        def task(self):
            task_p = super().task()
            model, stack = task_p.model, configs.layer_stack(task_p)
            stack.hidden_dims = 8192
            model.lm_tpl.stacked_transformer_tpl.set(
                x_times=6, checkpoint_policy=layers.AutodiffCheckpointType.SAVE_OUT_PROJ
            )
            model.fprop_dtype = jnp.float32
            model.ici_mesh_shape = [1, 2, 2]
            return task_p

        def datasets(self):
            return [one.set(seq_len=512, batch_size=8) for one in super().datasets()]

    @register
    class WideHeads(c4.C4SpmdGpt3Tiny):
        LR_COS_DECAY_END = 1

        def task(self):
            task_p = super().task()
            configs.layer_stack(task_p).set(num_heads=3, dim_per_head=32)
            task_p.train.learner.optimizer.lr_schedule = pax_fiddle.Config(schedules.Constant)
            return task_p
"""
BUILT = {
    "NUM_LAYERS": 6,
    "HIDDEN_DIMS": 8192,
    "CHECKPOINT_POLICY": "SAVE_OUT_PROJ",
    "FPROP_DTYPE": "float32",
    "ICI_MESH_SHAPE": [1, 2, 2],
    "MAX_SEQ_LEN": 512,
    "PERCORE_BATCH_SIZE": 2,
}


def test_show_check_and_plan_follow_what_the_code_builds(module):
    own = ("Own", *module(OVERRULING))
    twin = ("LmCloudSpmd2B", *(f"--set={name}={value}" for name, value in BUILT.items()))
    shown, expected = invoke_json("show", *own), invoke_json("show", *twin)
    for key in ("attributes", "params", "flops_per_token", "global_batch", "tokens", "ici_mesh"):
        assert shown[key] == expected[key]
    assert (shown["overruled"].keys(), shown["overruled"]["HIDDEN_DIMS"]) == (BUILT.keys(), 1024)
    assert shown["set_by"]["NUM_LAYERS"] == "task()"
    planned, expected = (invoke_json("plan", *each, "--target", "v4-8") for each in (own, twin))
    assert planned | {"name": ""} == expected | {"name": ""}
    status, said = invoke("check", *own)
    assert (status, "0 error(s), 1 warning(s)" in said) == (0, True)
    assert "HIDDEN_DIMS is 1024, but the code of Own builds 8192" in said
    assert "NUM_LAYERS is 6, not 18" in said


def test_an_override_that_the_constructor_undoes_is_a_finding(module):
    own = module("""
        @register
        class Own(lm_cloud.LmCloudSpmdTest):
            def __init__(self):
                self.NUM_LAYERS = 3
    """)
    said = findings("Own", *own, "--set", "NUM_LAYERS=5")["warning", "NUM_LAYERS"]
    assert "NUM_LAYERS is 5, but the code of Own builds 3" in said


def test_code_may_build_what_attributes_could_not(module):
    own = ("WideHeads", *module(OVERRULING))
    assert invoke("check", *own)[0] == 0
    layers = 2 * (4 * 96 + 2 * 256) * 64
    expected = 6 * (layers + 50_304 * 64) + 12 * 2 * 96 * 128
    assert invoke_json("show", *own)["flops_per_token"] == expected


def test_a_search_varies_only_what_the_code_follows(module):
    own = module(
        OVERRULING
        + """
    @register
    class FixedPolicy(lm_cloud.LmCloudSpmd2B):
        def task(self):
            task_p = super().task()
            task_p.model.lm_tpl.stacked_transformer_tpl.checkpoint_policy = "save_out_proj"
            return task_p
    """
    )
    search = (*own, "--target", "v5p-16", "--search")
    found = invoke_json("plan", "FixedPolicy", *search)
    assert not [each for each in found["candidates"] if "CHECKPOINT_POLICY" in each["overrides"]]
    assert invoke("plan", "Own", *search)[0] == 2


def test_a_class_built_on_upstreams_is_checked_and_warned_of(module):
    own = module("""
        from paxml.tasks.lm.params import c4 as theirs

        @register
        class Own(theirs.C4SpmdPipelineGpt3AdamMLPerfHPBS2k512Replicas):
            NUM_LAYERS = 8
            USE_BIAS = False
            ADAM_BETA1 = 0.0
    """)
    found = findings("Own", *own)
    assert "plain paxml.main" in found["warning", None]
    assert "ignore it" in found["warning", "USE_BIAS"]
    assert "replace 0" in found["warning", "ADAM_BETA1"]
    record = invoke_json("show", "Own", *own)
    assert (record["global_batch"], record["warmup_steps"]) == (2048, 199)
    assert invoke_json("show", "C4SpmdAdam", *own)["path"] == "paxml_exps.params.c4.C4SpmdAdam"


@pytest.mark.parametrize(
    ("text", "status", "said"),
    [
        ("class Own(c4.C4SpmdGpt3Tiny): pass", 2, "registers no experiment"),
        ("x = y", 2, "NameError: name 'y' is not defined (HERE, line 3)"),
        ("@register\nclass Own(c4.TransformerLmSpmdAdam): pass", 2, "has no datasets()"),
        (
            "@register\nclass Own(c4.C4SpmdGpt3Tiny):\n  def task(self):\n    return 1 / 0",
            1,
            "ZeroDivisionError: division by zero (HERE, line 6)",
        ),
        ("@register\nclass Own(c4.C4SpmdGpt3Tiny): ACTIVATION_CLS = 'GELU'", 1, "layers.GELU"),
    ],
)
def test_a_broken_module_gets_a_line_that_says_where(module, tmp_path, text, status, said):
    own = module(text)
    result = invoke("check", "Own", *own)
    assert result[0] == status
    assert said.replace("HERE", f"{tmp_path / own[1]}.py") in result[1]


def test_a_package_offers_experiments_through_an_entry_point(module, tmp_path):
    _, name = module("@register\nclass Packaged(lm_cloud.LmCloudSpmdTest): pass")
    info = tmp_path / "lab-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: lab\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        f"[paxml_exps.experiments]\nlab = {name}\nbad = absent\n"
    )
    sys.path.append(str(tmp_path))
    assert [row["path"] for row in invoke_json("list", "Packaged")] == [f"{name}.Packaged"]
    assert "The experiments of bad are left out" in invoke("list")[1]


def test_users_keep_golden_files_of_their_own(module, tmp_path, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", os.environ["XLA_FLAGS"])  # restored afterwards
    own = module("@register\nclass Own(lm_cloud.LmCloudSpmdTest): NUM_LAYERS = 3")
    assert invoke("golden", *own)[0] == 0
    (file,) = (tmp_path / "golden").iterdir()
    lines = file.read_text().splitlines()
    assert "task.model.lm_tpl.stacked_transformer_tpl.x_times: 3" in lines
    assert lines == sorted(lines)
    assert invoke("golden", *own, "--check")[0] == 0
    gone = file.with_name(f"{own[1]}.Gone.txt")
    gone.write_text(file.read_text())
    file.write_text(file.read_text().replace("x_times: 3", "x_times: 2"))
    assert invoke("golden", *own, "--check")[0] == 1
    assert invoke("golden", *own)[0] == 0
    assert (file.read_text().splitlines(), gone.exists()) == (lines, False)
    file.write_text("My notes.")
    assert "is not a golden file" in invoke("golden", *own)[1]
    assert file.read_text() == "My notes."


def test_the_second_look_needs_no_jax_until_a_source_changes(module, tmp_path):
    (tmp_path / "layers.txt").write_text("3")
    (tmp_path / "widths.py").write_text("WIDTH = 32")
    own = module("""
        import os
        from widths import WIDTH

        @register
        class Own(lm_cloud.LmCloudSpmdTest):
            MODEL_DIMS = WIDTH
            NUM_LAYERS = int(open("layers.txt").read())
            MAX_SEQ_LEN = int(os.environ.get("OWN_LENGTH", 8))

            def task(self):
                return super().task()
    """)

    first, second = (look("show", "Own", *own, cwd=tmp_path) for _ in range(2))
    assert (first[0], first[1], second[1]) == (second[0], True, False)
    assert second[0]["attributes"]["NUM_LAYERS"] == 3

    entries = (json.loads(path.read_text()) for path in cache_dir("specs").glob("*.json"))
    sources = next(
        e["sources"] for e in entries if str(tmp_path / "widths.py") in e["sources"]["files"]
    )
    assert {path.rpartition("/")[2] for path in sources["files"]} == {
        "layers.txt",
        "widths.py",
        f"{own[1]}.py",
    }
    assert "OWN_LENGTH" in sources["variables"]
    (tmp_path / "widths.py").write_text("WIDTH = 48")
    assert look("show", "Own", *own, cwd=tmp_path)[0]["attributes"]["MODEL_DIMS"] == 48


def test_a_class_with_its_own_input_is_judged_by_that_input(module):
    own = module("""
        from praxis import pax_fiddle
        from paxml_exps.data.synthetic import SyntheticInput

        class OwnInput(SyntheticInput):
            pass

        @register
        class Own(c4.C4SpmdGpt3Tiny):
            VOCAB_SIZE = 256

            def datasets(self):
                return [pax_fiddle.Config(OwnInput, batch_size=32, seq_len=8, is_training=True)]

        @register
        class Wrapping(Own):
            def datasets(self):
                return c4.C4SpmdGpt3Tiny.datasets(self)

        @register
        class Meshed(lm_cloud.LmCloudTransformerAdamTest):
            ICI_MESH_SHAPE = [1, 4, 1]
    """)
    assert set(findings("Own", *own)) == {("warning", "TARGET_LOG_PPLX")}
    assert invoke_json("show", "Own", *own)["global_batch"] == 32
    assert set(findings("Wrapping", *own)) == {("error", "VOCAB_SIZE")}
    assert set(findings("Meshed", *own)) == {("error", "ICI_MESH_SHAPE")}


def test_a_module_that_was_edited_after_its_import_is_not_cached_as_the_new_one(module, tmp_path):
    from paxml_exps.lookup import modules

    _, name = module("LAYERS = 2")
    modules.import_module(name)
    path = str(tmp_path / f"{name}.py")
    imported = memo.Sources.of([path], []).files[path]
    module("LAYERS = 8")
    assert modules.sources().files[path] == imported != memo.Sources.of([path], []).files[path]


PLAIN_CONFIG_WORK = """
import dataclasses, json, math
from pathlib import Path
import fiddle as fdl
from jax import numpy as jnp
from praxis import base_layer, layers, optimizers, pax_fiddle
from paxml_exps.recipes import configs

WeightInit = base_layer.WeightInit

class Own(c4.C4SpmdGpt3Tiny):
    FPROP_DTYPE = jnp.bfloat16
    CHECKPOINT_POLICY = layers.AutodiffCheckpointType.SAVE_NOTHING

    def sizes(self, dir):
        return json.loads((Path(dir) / "sizes.json").read_text()).get("hidden", dir)

    def task(self) -> pax_fiddle.Config:
        task_p = super().task()
        task_p.model.params_init = WeightInit.Gaussian(1 / math.sqrt(self.MODEL_DIMS))
        configs.layer_stack(task_p).set(hidden_dims=max(self.sizes("."), 8))
        if fdl.get_callable(task_p.train.learner.optimizer) is not optimizers.Adam:
            raise ValueError(f"{type(self).__name__} needs Adam".upper())
        return task_p
"""


@pytest.mark.parametrize(
    ("text", "read"),
    [
        ("os.environ.get('A'), os.getenv('B'), os.environ['PATH']", {"A", "B", "PATH"}),
        ("from os import environ as env\nX = env.get('A'), 'B' in env", {"A", "B"}),
        (PLAIN_CONFIG_WORK, set()),
        ("os.environ.get(f'A{1}')", None),
        ("env = os.environ", None),
        ("dict(os.environ)", None),
        ("os.path.expandvars('$A')", None),
        ("os.path.exists('local.json')", None),
        ("os.path.getsize('.')", None),
        ("from os.path import getsize as size", None),
        ("from os.path import *", None),
        ("getattr(os.path, 'getsize')('.')", None),
        ("__import__('os')", None),
        ("eval('1')", None),
        ("import pathlib\nX = pathlib.Path('.').stat().st_size", None),
        ("from pathlib import Path\nX = Path.home()", None),
        ("from pathlib import Path\nX = list(map(Path.exists, []))", None),
        ("from sentencepiece import SentencePieceProcessor", None),
        ("import tensorflow as tf\nX = tf.io.gfile.exists('a')", None),
        ("import numpy as np\ndef f(): return np.load('a')", None),
        ("import jax\nX = jax.device_count()", None),
        ("import time", None),
        ("def f(): import random", None),
        ("def f(): return open('a', 'r+')", None),
        ("try:\n  import local_settings\nexcept ImportError:\n  pass", None),
        ("from paxml_exps.recipes import datasets\nX = datasets.inputs.count_pieces('a')", None),
        ("from paxml.tasks.lm.params import c4 as t\nf = lambda: t.GPT_VOCABULARY.eos_id", None),
        ("def f(self): return self.datasets()[0].Instantiate()", None),
    ],
    ids=lambda value: str(sorted(value) if isinstance(value, set) else value)[:40],
)
def test_a_module_is_cached_only_if_its_inputs_can_be_listed(module, text, read):
    from paxml_exps.lookup import modules

    _, name = module(f"import os\n{text}")
    modules.import_module(name)
    found = purity.dependencies(sys.modules[name])
    assert (None if found.unproven else found.variables) == read


@pytest.mark.slow
def test_figures_are_fresh_after_a_change_that_no_hash_sees(module, tmp_path):
    (tmp_path / "sizes.py").write_text("import os\nLAYERS = os.path.getsize('marks')")
    own = module("""
        import sizes

        @register
        class Own(lm_cloud.LmCloudSpmdTest):
            NUM_LAYERS = sizes.LAYERS
    """)
    for layers in (2, 5):
        (tmp_path / "marks").write_text("x" * layers)
        result = python(PROGRAM, "show", "Own", *own, "--json", cwd=tmp_path)
        assert json.loads(result.stdout)["attributes"]["NUM_LAYERS"] == layers
        assert f"`os.path.getsize` ({tmp_path / 'sizes.py'}, line 2)" in result.stderr
