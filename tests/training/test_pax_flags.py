"""The flags of `paxml.main`, parsed as it parses them."""

import contextlib

import pytest
from absl.testing import flagsaver
from fiddle import absl_flags
from helpers import make
from jax.experimental import pjit

from paxml_exps.errors import InputError
from paxml_exps.main import with_full_name, with_overrides_applied
from paxml_exps.params.lm_cloud import LmCloudSpmdTest
from paxml_exps.training import trainer
from paxml_exps.training.starting import preflight

FULL = "paxml_exps.params.lm_cloud.LmCloudSpmdTest"
EXP, CONFIG = f"--exp={FULL}", f"--fdl_config={FULL}"
MESH = {"ICI_MESH_SHAPE": [1, 4, 1]}


@pytest.fixture
def given(tmp_path):
    trainer.prepare()
    with flagsaver.flagsaver():

        def parse(*arguments):
            absl_flags.flags_parser(["", f"--job_log_dir={tmp_path}", *arguments])

        yield parse


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ([EXP, "--fdl.NUM_LAYERS=3"], f"ignores --fdl.NAME=VALUE. .* pass {CONFIG}"),
        ([EXP, "--fiddler=a.b"], "ignores --fiddler"),
        ([EXP, CONFIG], "takes --exp, and ignores --fdl_config"),
        (["--mode=decode"], "nothing to decode"),
        (["--mode=decode_once"], "nothing to decode"),
        (["--mode=infer"], "nothing to decode"),
        (["--mode=decode_once", "--eval_during_decode"], "holds no checkpoint"),
        (["--mode=eval", "--restore_checkpoint_dir=a"], "it is for --mode=decode or"),
        (["--mode=decode", "--restore_checkpoint_step=3"], "it is for --mode=decode_once"),
        (["--num_hosts=2", "--host_idx=0"], "each host runs alone"),
        *[(["--enable_auto_sharding"], "no automatic sharding")] * (not hasattr(pjit, "AUTO")),
    ],
)
def test_a_flag_that_would_mislead_is_refused(given, arguments, said):
    given(*arguments)
    with pytest.raises(InputError, match=said):
        preflight.preflight(make(LmCloudSpmdTest, **MESH))


def test_decoding_is_refused_where_praxis_would_lose_the_positions(given):
    class Own(LmCloudSpmdTest):
        TRAINABLE_POSITION_EMB = True

        def decode_datasets(self):
            return self.eval_datasets()

    given("--mode=decode")
    with pytest.raises(InputError, match="loses the learned positions"):
        preflight.preflight(make(Own, **MESH))
    preflight.preflight(make(Own, **MESH, EMBEDDING_LOOKUP_STYLE="index"))


def test_a_flag_that_is_merely_idle_gets_a_warning(given, caplog):
    idle = [
        *("noeval_on_test", "decode_during_train", "eval_during_decode", "decode_output_pickle"),
        *("study=a", "num_trials=2", "tfds_data_dir=a", "pmap_use_tensorstore"),
        *("tf_data_service_address=a", "tf_data_service_port=1"),
    ]
    given(*(f"--{flag}" for flag in idle))
    preflight.preflight(make(LmCloudSpmdTest, **MESH, JOB_DIR="elsewhere"))
    for flag in idle:
        assert f"--{flag.partition('=')[0]} has no effect" in caplog.text
    assert "JOB_DIR (elsewhere) has no effect" in caplog.text


def test_flags_that_work_pass_in_silence(given, caplog):
    given(EXP, "--eval_on_test", "--noenable_summary_writer", "--noglobally_use_hardware_rng")
    preflight.preflight(make(LmCloudSpmdTest, **MESH))
    assert "no effect" not in caplog.text


def test_eval_says_that_it_waits(given, caplog):
    given("--mode=eval")
    preflight.preflight(make(LmCloudSpmdTest, **MESH))
    assert "no checkpoint yet. --mode=eval waits for one" in caplog.text


@pytest.mark.parametrize(("name", "is_known"), [("NUM_LAYERS", True), ("NUM_LAYRES", False)])
def test_overrides_of_fdl_config_are_applied_and_checked(given, name, is_known):
    given(CONFIG, f"--fdl.{name}=3", "--fdl.ICI_MESH_SHAPE=[1,4,1]")
    experiment = absl_flags.create_buildable_from_flags(module=None, allow_imports=True)
    refusal = pytest.raises(InputError, match="Did you mean NUM_LAYERS")
    with contextlib.nullcontext() if is_known else refusal:
        experiment.validate()
        experiment.release()
        assert experiment.task().model.lm_tpl.stacked_transformer_tpl.x_times == 3
        assert (experiment.spec().path, name in experiment.spec().overrides) == (FULL, True)


def test_our_entry_point_turns_exp_into_the_form_that_takes_overrides():
    arguments = with_full_name(["--exp=LmCloudSpmdTest", "--fdl.NUM_LAYERS=3"])
    assert with_overrides_applied(arguments) == [CONFIG, "--fdl.NUM_LAYERS=3"]
    assert with_overrides_applied([EXP]) == [EXP]
