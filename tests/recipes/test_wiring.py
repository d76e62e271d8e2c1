import pytest
import seqio
from helpers import SPECS, make
from paxml.tasks.lm import model_params
from paxml.tasks.lm.params import c4 as upstream_c4
from praxis import base_hyperparams, layers

from paxml_exps import params
from paxml_exps.catalog import figures
from paxml_exps.catalog.attributes import ACTIVATIONS, ATTRIBUTES, REMAT_POLICIES
from paxml_exps.catalog.schedule import UNSET_POINTS
from paxml_exps.params import c4, lm_cloud
from paxml_exps.recipes import configs
from paxml_exps.recipes.variants import realize, variant

MLPERF = c4.C4SpmdPipelineGpt3AdamMLPerfHPBS2k512Replicas


def text(experiment):
    configs = (experiment.task(), *experiment.datasets())
    return [base_hyperparams.nested_struct_to_text(config) for config in configs]


def test_a_zero_is_not_replaced_by_a_default():
    zeros = dict.fromkeys(
        ("ADAM_BETA1", "ADAM_BETA2", "ADAM_EPSILON", "ADAM_CLIP_THRESHOLD"), 0.0
    ) | {"CLIP_GRADIENT_NORM_TO_VALUE": 0.0}
    adam = make(c4.C4SpmdAdam, **zeros).task().train.learner.optimizer
    assert (adam.beta1, adam.beta2, adam.epsilon, adam.clip_threshold) == (0, 0, 0, 0)
    assert adam.clip_gradient_norm_to_value == 0


@pytest.mark.parametrize(
    ("each", "rate", "warmup", "end"),
    [(4, 2e-5, 199, 81450), (1.5, 2e-5, 530, 217200), (8, 3e-5, 100, 40725), (32, 3e-5, 25, 10182)],
)
def test_mlperf_figures_follow_the_declared_mesh(each, rate, warmup, end):
    experiment = make(MLPERF, PERCORE_BATCH_SIZE=each)
    adam = experiment.task().train.learner.optimizer
    schedule = adam.lr_schedule
    assert (adam.learning_rate, schedule.warmup_steps, schedule.decay_end) == (rate, warmup, end)
    assert experiment.datasets()[0].batch_size == each * 512


@pytest.mark.parametrize("name", ["LmCloudSpmdTest", "C4SpmdGpt3Tiny", MLPERF.__name__])
def test_the_plain_schedule_is_praxis_schedule(name):
    cls = getattr(c4, name, None) or getattr(lm_cloud, name)
    adam = base_hyperparams.instantiate(cls().task().train.learner.optimizer)
    schedule = figures.derive(SPECS[name]).schedule
    for step in (0, 1, 19, 20, 21, 150, 200, 4000, 4001, 50_000, 400_000):
        assert schedule.rate(step) == pytest.approx(float(adam.get_learning_rate(step)), rel=1e-4)


@pytest.mark.parametrize(
    ("cls", "name", "value"),
    [
        (lm_cloud.LmCloudSpmdTest, "DECAY_END", 9000),
        (lm_cloud.LmCloudSpmdTest, "CLIP_GRADIENT_NORM_TO_VALUE", 1.0),
        (lm_cloud.LmCloudSpmdTest, "EMBEDDING_LOOKUP_STYLE", "index"),
        (lm_cloud.LmCloudSpmdPipeline9B, "PACKED_INPUT", False),
        (lm_cloud.LmCloudSpmdPipeline9B, "USE_FP8", True),
        (c4.C4SpmdAdam, "CHECKPOINT_POLICY", "SAVE_NOTHING"),
        (c4.C4SpmdAdam, "TARGET_LOG_PPLX", 3.0),
        (c4.C4SpmdGpt3Tiny, "USE_BIAS", False),
        (c4.C4SpmdGpt3Tiny, "SOFTMAX_CAP_LOGITS", 30.0),
    ],
)
def test_attributes_that_upstream_ignores_are_wired(cls, name, value):
    assert text(make(cls, **{name: value})) != text(cls())


def test_every_attribute_is_documented_and_every_choice_is_real():
    params.register_all()
    used = {name for spec in SPECS.values() for name in spec.settings}
    assert used | set(UNSET_POINTS) == set(ATTRIBUTES)
    assert set(REMAT_POLICIES.choices) == set(layers.AutodiffCheckpointType.__members__)
    assert all(isinstance(realize("ACTIVATION_CLS", name), type) for name in ACTIVATIONS.choices)


def test_any_spmd_experiment_can_be_pipelined_by_a_mixin():
    class Staged(c4.Pipelined, c4.C4Spmd16BAdam32Replicas):
        NUM_STAGES = 4
        ICI_MESH_SHAPE = [4, 1, 4, 2]
        MICROBATCH_SIZE = 8

    task_p = Staged().task()
    assert task_p.model.lm_tpl.stacked_transformer_tpl.num_pipeline_stages == 4
    assert configs.layer_stack(task_p).num_layers == 9


def test_the_public_functions_wire_a_class_of_paxs_as_upstreams_do():
    class Own(model_params.TransformerLmSpmdAdafactor):
        PERCORE_BATCH_SIZE = 1
        ICI_MESH_SHAPE = [1, 2, 2]

        def datasets(self):
            return []

    for name, value in vars(make(c4.C4SpmdGpt3Tiny).spec().values).items():
        if not hasattr(Own, name):
            setattr(Own, name, value)
    Own.ACTIVATION_CLS = layers.GELU

    def wired(module):
        task_p = module.set_adam_and_learning_rate_schedule(cls=Own(), task_p=Own().task())
        task_p = module.configure_gpt3_task(Own(), task_p)
        assert task_p.early_stopping_fn.target_log_pplx == 2.69
        return base_hyperparams.nested_struct_to_text(task_p.set(early_stopping_fn=None))

    assert wired(c4) == wired(upstream_c4)


def test_early_stopping_reads_the_validation_of_any_name():
    stop = c4.EarlyStoppingFn(target_log_pplx=3.0)
    assert stop({"eval_test_Mine/metrics/log_pplx": 3.0}, None, 1, False, None)
    assert not stop({"eval_test_Mine/metrics/log_pplx": 3.01}, None, 1, False, None)
    assert not stop({"train/log_pplx": 1.0, "eval_train/metrics/log_pplx": 1.0})
    second = c4.EarlyStoppingFn(target_log_pplx=3.0, dataset="B")
    assert second({"eval_test_A/metrics/log_pplx": 9, "eval_test_B/metrics/log_pplx": 2})


def test_a_tfds_task_is_registered_in_each_version_and_pinned():
    tasks = c4.TaskRegistry.add_versioned_tfds_task(
        "own",
        versions=["1.0.0", "2.0.0"],
        pinned_version="2.0.0",
        tfds_name="corpus/en",
        output_features={},
    )
    names = {task.name: task.source.tfds_dataset.name for task in tasks}
    assert names == {
        "own_1.0.0": "corpus/en:1.0.0",
        "own_2.0.0": "corpus/en:2.0.0",
        "own": "corpus/en:2.0.0",
    }
    assert seqio.get_mixture_or_task("own") is tasks[-1]


def test_an_upstream_class_gets_our_data_and_steps_that_beat_its_task():
    cls = variant(upstream_c4.C4Spmd1BAdam4ReplicasLimitSteps, {"NUM_TRAIN_STEPS": 3})
    assert cls().task().train.num_train_steps == 3
    validation = cls().datasets()[1]
    assert (validation.tokenizer, validation.eval_loop_num_batches) == ("t5", -1)
