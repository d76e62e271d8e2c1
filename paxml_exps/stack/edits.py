"""The edits that carry Pax 1.4.0 to today's JAX, NumPy and glibc.

They cover library drift and start-up cost only. Behaviour belongs in the rest of this package.
"""

import dataclasses
import hashlib

# Written into each ported wheel's metadata, so that a changed table is noticed.
STAMP_FILE = "EXPS_EDITS"


@dataclasses.dataclass(frozen=True)
class Edit:
    """Replaces every `old` with `new`. Each glob in `files` must match a file that has `old`."""

    files: tuple[str, ...]
    old: str
    new: str
    why: str


_PAXML = "paxml/**/*.py"
_PRAXIS = "praxis/**/*.py"
_SHAMPOO = "optax_shampoo/*.py"
_PY_UTILS = ("praxis/py_utils.py",)

_RENAMES = (
    Edit(
        (_PRAXIS, _SHAMPOO, "orbax/**/*.py"),
        "jax.tree_map",
        "jax.tree.map",
        "JAX moved it.",
    ),
    Edit((_PAXML, _PRAXIS, _SHAMPOO), "jax.tree_flatten", "jax.tree.flatten", "JAX moved it."),
    Edit((_PAXML, _SHAMPOO), "jax.tree_unflatten", "jax.tree.unflatten", "JAX moved it."),
    Edit((_SHAMPOO,), "pjit.PartitionSpec", "jax.sharding.PartitionSpec", "JAX moved it."),
    Edit(
        (_SHAMPOO,),
        "pjit.with_sharding_constraint",
        "jax.lax.with_sharding_constraint",
        "JAX moved it.",
    ),
    Edit(
        ("psgd_jax/*.py",),
        "from optax._src import base, transform, clipping",
        "import optax as clipping\nfrom optax._src import base, transform",
        "Optax 0.2.7 removed that module. Its functions are public.",
    ),
    Edit(
        ("praxis/asserts.py",),
        "jax.core.InconclusiveDimensionOperation",
        "jax.errors.InconclusiveDimensionOperation",
        "JAX moved it.",
    ),
    Edit(("paxml/xla_passthrough.py",), "np.unicode_", "np.str_", "NumPy 2 dropped the alias."),
    Edit(
        ("orbax/checkpoint/msgpack_utils.py",),
        "np.issctype(type(x))",
        "isinstance(x, np.generic)",
        "NumPy 2 dropped issctype.",
    ),
    Edit(
        ("orbax/checkpoint/pytree_checkpoint_handler.py",),
        "    def _maybe_set_default_restore_types(\n",
        """\
    checkpoint_restore_args = jax.tree.map(
        lambda stored, args: None if stored is None else args,
        structure, checkpoint_restore_args, is_leaf=lambda x: x is None)

    def _maybe_set_default_restore_types(
""",
        "OCDBT stores an empty node as None, which JAX no longer matches with any other node.",
    ),
)

_FP8 = tuple(
    Edit(
        ("praxis/layers/injection/fp8_nvidia_gpu.py",),
        f"fp8_ops.{function}(\n        comp_dtype,",
        f"fp8_ops.{function}(\n        comp_dtype, jnp.{dtype},",
        "Flax now takes as an argument the FP8 type that it used to fix.",
    )
    for function, dtype in (("in_qdq", "float8_e4m3fn"), ("out_qdq", "float8_e5m2"))
)

_SHARDING = (
    Edit(
        ("paxml/tasks_lib.py",),
        "with jax.spmd_mode('allow_all'):",
        "if True:",
        "JAX now always allows what this mode allowed.",
    ),
    Edit(
        ("paxml/partitioning.py",),
        "if not isinstance(p, pjit.AUTO)",
        "if True",
        "JAX dropped XLA's automatic sharding, so no spec can be AUTO.",
    ),
    Edit(
        ("praxis/base_input.py",),
        "from jax.lib import xla_client as xc\n",
        "",
        "JAX dropped xla_client. The next edit stands in for its one use.",
    ),
    Edit(
        ("praxis/base_input.py",),
        "    return jax.tree_util.tree_map(_make_array, arrays, global_shapes)\n",
        """\
    def _in_device_order(x, global_shape, pspec):
      order = global_mesh.devices.flatten()[list(device_order)]
      rows = jax.NamedSharding(jax.sharding.Mesh(order, 'rows'), jax.P('rows'))
      parts = py_utils.put_to_devices(x, global_mesh.local_devices)
      x = jax.make_array_from_single_device_arrays(global_shape.shape, rows, parts)
      return jax.device_put(x, jax.NamedSharding(global_mesh, pspec))

    return jax.tree.map(_in_device_order, arrays, global_shapes, pspecs)
""",
        "JAX dropped GSPMDSharding, which placed a fractional batch over several hosts.",
    ),
    Edit(
        ("praxis/layers/pipeline.py",),
        "\n          spmd_axis_name=self.weight_split_dims_mapping.stages[0],",
        "",
        "A circular pipeline's init names the stage axis in two nested vmaps, which JAX now "
        "refuses. The outer one, edited here, is over repeats.",
    ),
    Edit(
        ("paxml/setup_jax.py",),
        "  if globally_use_hardware_rng:\n",
        "  jax.config.update('jax_threefry_partitionable', False)\n"
        "  if globally_use_hardware_rng:\n",
        "JAX changed this default, and with it the initial weights that a seed gives.",
    ),
)

# pmap's arrays are now ordinary sharded arrays, whose shards keep a leading axis of 1.
_PMAP = (
    Edit(
        _PY_UTILS,
        "def _unreplicate(x):\n",
        """\
def _pmap_sharding(devices):
  return jax.NamedSharding(jax.sharding.Mesh(devices, 'batch'), jax.P('batch'))


def _is_from_pmap(x):
  sharding = getattr(x, 'sharding', None)
  return (isinstance(sharding, jax.NamedSharding)
          and sharding.mesh.axis_names == ('batch',)
          and x.shape[:1] == (sharding.mesh.size,)
          and sharding.shard_shape(x.shape)[0] == 1)


def _unreplicate(x):
  if _is_from_pmap(x):
    return x.addressable_data(0)[0]
  return _first_shard(x)


def _first_shard(x):
""",
        "A shard of a pmap result has an axis more than Pax expects.",
    ),
    Edit(
        ("paxml/trainer_lib.py",),
        "jax.device_put_replicated(state, jax.local_devices())",
        "py_utils.replicate_for_pmap(state)",
        "JAX dropped device_put_replicated.",
    ),
    Edit(
        _PY_UTILS,
        "def convert_fully_replicated_array_to_pmap_array(arr):\n",
        """\
def replicate_for_pmap(x):
  devices = jax.local_devices()
  parts = [jax.device_put(x, device)[None] for device in devices]
  return jax.make_array_from_single_device_arrays(
      (len(devices), *np.shape(x)), _pmap_sharding(devices), parts)


def convert_fully_replicated_array_to_pmap_array(arr):
  return replicate_for_pmap(arr.addressable_data(0))


def _convert_with_pmap_sharding(arr):
""",
        "JAX dropped PmapSharding and device_put_replicated.",
    ),
    Edit(
        _PY_UTILS,
        "global_shape = arr.addressable_data(0).shape",
        "global_shape = arr.shape[1:]",
        "A shard of a pmap result has an axis more than Pax expects.",
    ),
    Edit(
        _PY_UTILS,
        "      [shard.data for shard in arr.addressable_shards],\n      key=",
        "      [shard.data[0] for shard in arr.addressable_shards],\n      key=",
        "A shard of a pmap result has an axis more than Pax expects.",
    ),
)

_IMPORTS = (
    Edit(
        ("lingvo/core/ops/__init__.py",),
        """\
  gen_x_ops = tf.load_op_library(
      tf.resource_loader.get_path_to_datafile('x_ops.so'))
""",
        """\
  import functools

  _PATH = tf.resource_loader.get_path_to_datafile('x_ops.so')
  _library = functools.cache(lambda: tf.load_op_library(_PATH))

  class _LoadedOnFirstCall:

    def __getattr__(self, op):
      return lambda *args, **kwargs: getattr(_library(), op)(*args, **kwargs)

  gen_x_ops = _LoadedOnFirstCall()
""",
        "x_ops.so needs glibc 2.38, and Pax's experiment modules import it without calling it.",
    ),
)


def _named_factory(file: str, name: str, value: str, *, defined_before: str) -> tuple[Edit, Edit]:
    why = "To find a lambda's source, Fiddle parses its whole module: over a second for each."
    definition = f"\ndef {name}():\n  return {value}\n\n"
    return (
        Edit((file,), f"default_factory=lambda: {value}", f"default_factory={name}", why),
        Edit((file,), f"\n{defined_before}", f"{definition}\n{defined_before}", why),
    )


_START_UP = (
    *_named_factory(
        "praxis/optimizers.py",
        "_split_over_axis_one",
        "[-1, 1, -1]",
        defined_before="class DistributedShampoo(",
    ),
    *(
        edit
        for mode in ("TRAIN", "EVAL", "DECODE")
        for edit in _named_factory(
            "paxml/tasks_lib.py",
            f"_mutable_in_{mode.lower()}",
            f"{mode}_DEFAULT_MUTABLE_LIST[:]",
            defined_before=f"{mode}_DEFAULT_MUTABLE_LIST = ",
        )
    ),
    Edit(
        ("lingvo/core/hyperparams.py",),
        "from lingvo.core import symbolic\n",
        "symbolic = lazy_loader.LazyLoader('symbolic', globals(), 'lingvo.core.symbolic')\n",
        "It imports SymPy, which only Lingvo's own models need.",
    ),
    Edit(
        ("praxis/layers/ngrammer.py",),
        "\nimport sympy\n",
        "\nfrom etils import epy\nwith epy.lazy_imports():\n  import sympy\n",
        "Only an N-Grammer layer needs it.",
    ),
    Edit(
        ("t5/evaluation/metrics.py",),
        "from rouge_score import rouge_scorer\n",
        "from etils import epy\nwith epy.lazy_imports():\n  from rouge_score import rouge_scorer\n",
        "It imports NLTK, which only ROUGE needs.",
    ),
)

EDITS = (*_RENAMES, *_FP8, *_SHARDING, *_PMAP, *_IMPORTS, *_START_UP)


def stamp() -> str:
    changes = [(edit.files, edit.old, edit.new) for edit in EDITS]
    return hashlib.sha256(repr(changes).encode()).hexdigest()
