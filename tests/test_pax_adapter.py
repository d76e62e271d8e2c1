"""The private names that we rely on exist in the installed Pax, Praxis and Orbax."""

import ast
import importlib
import inspect
import re
import runpy
import sys
from unittest import mock

import pytest
from helpers import ROOT

pytestmark = pytest.mark.short
ADAPTER = ROOT / "paxml_exps/pax_adapter.py"


def private_names(file):
    """Those that it reads from objects or overrides, and those in its strings."""
    nodes = list(ast.walk(ast.parse(file.read_text())))
    names = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    names |= {node.value for node in nodes if isinstance(node, ast.Constant)}
    classes = [node for node in nodes if isinstance(node, ast.ClassDef)]
    names |= {getattr(member, "name", "") for cls in classes for member in cls.body}
    return {name for name in names if re.fullmatch(r"_[a-z]\w*", str(name))}


def library_text():
    from orbax.checkpoint import pytree_checkpoint_handler
    from praxis import base_input
    from tensorflow.python.data.ops import dataset_ops

    from paxml_exps import pax_adapter

    modules = [m for m in vars(pax_adapter).values() if inspect.ismodule(m)]
    modules = [m for m in modules if m.__name__.startswith("paxml.")]
    return "".join(
        map(inspect.getsource, [*modules, base_input, pytree_checkpoint_handler, dataset_ops])
    )


def test_the_libraries_have_every_name_that_the_adapter_uses():
    text, names = library_text(), private_names(ADAPTER) - {"_pipeline", "_type_hints_cache"}
    assert len(names) > 25
    assert {name for name in names if not re.search(rf"(def |self\.){name}\b", text)} == set()


def test_fiddle_reads_the_annotations_of_a_class_once():
    from fiddle._src import signatures
    from praxis import layers

    from paxml_exps.training import pax_patches

    pax_patches.install()
    assert signatures.get_type_hints(layers.Linear) is signatures.get_type_hints(layers.Linear)


def test_configs_are_copied_and_ordered_as_fiddle_itself_does_it():
    import fiddle as fdl
    from praxis import layers, pax_fiddle

    from paxml_exps import pax_adapter
    from paxml_exps.training import pax_patches

    pax_patches.install()
    config = pax_fiddle.Config(layers.Transformer, num_heads=2, mesh_axis_names=["data"])
    config.input_dims, config.ln_tpl = 8, config.tr_fflayer_tpl.ln_tpl
    fdl.add_tag(config, "num_heads", pax_fiddle.DoNotBuild)
    ours, theirs = config.clone(), fdl.Buildable.__deepcopy__(config, {})
    assert ours == config and vars(ours) == vars(theirs)
    assert ours.ln_tpl is ours.tr_fflayer_tpl.ln_tpl is not config.ln_tpl
    ours.mesh_axis_names.append("mdl")
    fdl.clear_tags(ours, "num_heads")
    assert config.mesh_axis_names == ["data"] and fdl.get_tags(config, "num_heads")

    with_others = pax_fiddle.Config(lambda a=0, b=0, **_: None, z=1, b=2, a=3)
    for each in (config, with_others):
        ordered = pax_adapter._stock_ordered_arguments(each)
        assert each.__flatten__()[1].argument_names == tuple(ordered)


def test_no_other_module_reads_them():
    """Praxis's layers and inputs are extended through their protected methods, as it intends."""
    foreign, found = private_names(ADAPTER), {}
    for file in set(ROOT.glob("paxml_exps/**/*.py")) - {ADAPTER}:
        nodes = [n for n in ast.walk(ast.parse(file.read_text())) if isinstance(n, ast.Attribute)]
        own = {n.attr for n in nodes if isinstance(n.ctx, ast.Store) and is_on_self(n)}
        own |= set(re.findall(r"def (_\w+)", file.read_text()))
        if used := {n.attr for n in nodes} & foreign - own:
            found[file.name] = used
    assert found == {}


def is_on_self(node):
    return isinstance(node.value, ast.Name) and node.value.id == "self"


def test_the_protected_methods_that_we_override_exist():
    from praxis import base_input, layers

    for name in ("_dot_atten", "_dot_atten_one_step", "_scale_query", "_shard_blnh"):
        assert hasattr(layers.DotProductAttention, name)
    for name in ("_get_state_internal", "_set_state_internal"):
        assert hasattr(base_input.BaseInput, name)


def test_a_summary_writer_that_closes_during_a_trace_stays_out_of_the_graph(tmp_path):
    import tensorflow as tf
    from paxml import summary_utils

    from paxml_exps.training import pax_patches

    pax_patches.install()
    (abandoned := summary_utils.get_summary_writer(tmp_path)).__enter__()

    @tf.function(autograph=False)
    def traced():
        abandoned.__exit__(None, None, None)

    assert not traced.get_concrete_function().graph.get_operations()


def functions_of_the_libraries():
    libraries = ("paxml", "praxis", "fiddle", "jax")
    return {
        (module_name, name): value
        for module_name, module in list(sys.modules.items())
        if module_name.partition(".")[0] in libraries
        for name, value in vars(module).items()
        if callable(value) or name == "_type_hints_cache"
    }


def replaced_since(before):
    now = functions_of_the_libraries()
    return [key for key, value in before.items() if now[key] is not value]


@pytest.mark.parametrize(
    "name",
    [
        "modeling.offload",
        "pax_adapter",
        "training.compiled.compilation_cache",
        "training.pax_patches",
    ],
)
def test_importing_replaces_nothing(name):
    file = importlib.import_module(f"paxml_exps.{name}").__file__
    before = functions_of_the_libraries()
    runpy.run_path(file)  # as its first import ran it
    assert replaced_since(before) == []


def test_making_an_experiment_installs_the_patches_once():
    from paxml import train

    from paxml_exps.params.smol import SmolTiny
    from paxml_exps.training import pax_patches

    class WithOwnInit(SmolTiny):
        def __init__(self):
            pass

    with mock.patch.object(pax_patches, "install", wraps=pax_patches.install) as install:
        WithOwnInit()
    assert install.called and train._create_checkpointer is pax_patches.UnbuiltCheckpointer
    before = functions_of_the_libraries()
    pax_patches.install()
    assert replaced_since(before) == []
