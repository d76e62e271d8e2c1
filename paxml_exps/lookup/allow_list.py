"""What a user's module may use, and still be cached: nothing here reads the world unobserved.

Files that `open` or a Path's `read_text` opens are observed, and so are named variables.
"""


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Every member of these, and of the modules below them.
MODULES = _words("""
    __future__ abc collections copy dataclasses enum fractions functools itertools json math re
    typing flax.linen jax.lax jax.nn
    praxis.asserts praxis.base_layer praxis.base_model praxis.decoder_hparams praxis.layers
    praxis.optimizers praxis.pytypes praxis.schedules
    paxml.base_experiment paxml.experiment_registry paxml.learners paxml.sgf paxml.tasks_lib
    paxml.tasks.lm.model_params paxml.tasks.lm.params
    paxml_exps.catalog.attributes paxml_exps.catalog.mesh paxml_exps.catalog.mlperf
    paxml_exps.catalog.layers paxml_exps.catalog.terms
    paxml_exps.catalog.shape paxml_exps.data.synthetic paxml_exps.errors paxml_exps.modeling
    paxml_exps.params paxml_exps.recipes paxml_exps.training.tracking.trackers
""")

_ARRAYS = """
    abs arange array asarray bfloat16 bool_ ceil concatenate cos dot dtype einsum exp float16
    float32 float64 floor inf int8 int32 linspace log log2 matmul maximum mean minimum ndarray ones
    ones_like pi prod reshape sin sqrt square stack sum tanh where zeros zeros_like
"""
_LOGGING = "debug error getLogger info warning"
_MEMBERS_OF = {
    "absl.logging": _LOGGING,
    "fiddle": "Config Partial get_callable update_callable",
    "jax": "Array ShapeDtypeStruct",
    "jax.numpy": _ARRAYS,
    "logging": _LOGGING,
    "numpy": _ARRAYS,
    "os": "sep",
    "pathlib": "Path PurePath PurePosixPath",
    "posixpath": "abspath basename dirname join normpath splitext",
    "praxis.base_input": "BaseInput BaseInputSpecsProvider",
    "praxis.pax_fiddle": "Config PaxConfig get_callable instance_field template_field",
    "praxis.py_utils": "NestedMap",
    "tomllib": "load loads",
    "yaml": "safe_load",
}
MEMBERS = frozenset(
    f"{module}.{name}" for module, names in _MEMBERS_OF.items() for name in names.split()
)

BUILTINS = _words("""
    abs all any bool bytes callable classmethod dict divmod enumerate filter float format frozenset
    getattr hasattr int isinstance issubclass iter len list map max min next object pow print
    property range repr reversed round set setattr slice sorted staticmethod str sum super tuple
    type zip __doc__ __name__
""")

SPECIAL_NAMES = _words("__call__ __class__ __doc__ __init__ __module__ __name__ __post_init__")

# Those that may be called on an object whose origin the syntax does not show.
METHODS = frozenset(
    name for kind in (str, list, dict, set, int, float) for name in dir(kind) if name[0] != "_"
) | _words(f"""
    {_LOGGING}
    read read_bytes read_text readline readlines close decode joinpath with_name with_suffix
    set clone copy_fields_from set_sharding_params_v1
    architecture configure_optimizer datasets eval_datasets task train_datasets trackers
    _dataset_common astype reshape transpose mean sum add_summary create_child create_children
    create_variable
""")


def covers(module: str) -> bool:
    return any(module == name or module.startswith(f"{name}.") for name in MODULES)


def leads_to_any(module: str) -> bool:
    """Tells whether there is a reason to import it."""
    return covers(module) or any(name.startswith(f"{module}.") for name in MODULES | MEMBERS)
