"""The mesh and the batch as Megatron's nodes, parallel sizes and microbatches."""

import dataclasses

from paxml_exps.catalog.mesh import batch_on, mesh_attribute
from paxml_exps.catalog.terms.finding import either, neighbours
from paxml_exps.errors import InputError
from paxml_exps.exchange.megatron.translation import Translation

GPUS_PER_NODE = 8


@dataclasses.dataclass(frozen=True)
class Cluster:
    nodes: int
    per_node: int

    @property
    def gpus(self) -> int:
        return self.nodes * self.per_node


def _largest_divisor(whole: int, limit: int) -> int:
    return next((n for n in range(limit, 0, -1) if whole % n == 0), 1)


def _cluster(t: Translation) -> Cluster:
    nodes, per_node, mesh = t.choices.nnodes, t.choices.nproc_per_node, t.figures.mesh
    if mesh is None or (nodes and per_node):
        return Cluster(nodes or 1, per_node or GPUS_PER_NODE)
    devices = mesh.devices
    each = per_node or (devices // nodes if nodes else _largest_divisor(devices, GPUS_PER_NODE))
    if devices % (nodes or each) or (nodes and each > GPUS_PER_NODE):
        given = f"{nodes} node(s) of up to {GPUS_PER_NODE}" if nodes else f"nodes of {per_node}"
        raise InputError(
            f"The mesh's {devices:,} device(s) do not make {given} GPUs. For another number of "
            "GPUs, give both --nnodes and --nproc-per-node."
        )
    return Cluster(devices // each, each)


def _require_tensor_shards(t: Translation, shards: int, gpus: int) -> None:
    heads, hidden = t.flags["num_attention_heads"], t.flags["ffn_hidden_size"]
    groups = t.flags.get("num_query_groups", heads)

    def works(n: int) -> bool:
        return heads % n == hidden % n == gpus % n == 0 and 0 in (groups % n, n % groups)

    if not works(shards):
        grouped = f" in {groups} groups" if groups != heads else ""
        raise InputError(
            f"Megatron cannot split {heads} heads{grouped} and HIDDEN_DIMS={hidden} into {shards} "
            f"tensor shards over a stage's {gpus:,} GPU(s). Use --tensor-model-parallel-size "
            f"{either(neighbours(shards, works, heads))}."
        )


def _require_stages(t: Translation, stages: int, gpus: int) -> None:
    layers = t.flags["num_layers"]

    def works(n: int) -> bool:
        return layers % n == gpus % n == 0

    if not works(stages):
        raise InputError(
            f"{stages} stages must divide both {layers} layers and {gpus:,} GPU(s). Use "
            f"--pipeline-model-parallel-size {either(neighbours(stages, works, layers))}."
        )


def _global_batch(t: Translation, gpus: int) -> int:
    per_device, passes = t.read("PERCORE_BATCH_SIZE"), t.read("GRADIENT_ACCUMULATION_STEPS", 1)
    if t.figures.global_batch:
        return t.figures.global_batch
    if not (per_device and (batch := batch_on(gpus, per_device) * passes)):
        raise InputError(
            f"{t.spec.name} declares no mesh, and PERCORE_BATCH_SIZE={per_device} makes no batch "
            f"on {gpus} GPU(s). Set PERCORE_BATCH_SIZE, or give more GPUs."
        )
    t.differ(
        "PERCORE_BATCH_SIZE",
        f"No mesh is declared, so the global batch of {batch:,} follows from the {gpus:,} GPU(s).",
    )
    return batch


def _micro_batch(t: Translation, batch: int, replicas: int) -> int:
    """Megatron's is what one replica takes at once. Pax's spans all the replicas."""
    share, rest = divmod(batch, replicas)
    if rest:
        raise InputError(
            f"Megatron needs whole sequences for each of the {replicas:,} data-parallel replicas, "
            f"and the global batch is {batch:,}. Raise --tensor-model-parallel-size or "
            "--pipeline-model-parallel-size, or give fewer GPUs with --nnodes and --nproc-per-node."
        )
    if given := t.choices.micro_batch_size:
        if share % given:
            options = neighbours(given, lambda n: share % n == 0, share)
            raise InputError(
                f"--micro-batch-size {given} does not divide a replica's {share:,} sequence(s). "
                f"Use {either(options)}."
            )
        return given
    pipeline = t.figures.pipeline
    parts = t.read("GRADIENT_ACCUMULATION_STEPS", 1) * (pipeline.microbatches if pipeline else 1)
    # With fewer GPUs a replica's share grows, but what it can hold at once does not.
    mesh = t.figures.mesh
    declared = mesh.sizes["replica"] * mesh.sizes["data"] if mesh else replicas
    micro = _largest_divisor(share, batch // parts // max(declared, replicas))
    if share // micro != parts:
        name = "MICROBATCH_SIZE" if pipeline else "GRADIENT_ACCUMULATION_STEPS"
        t.differ(name, f"A step has {share // micro:,} microbatch(es), not {parts:,}.")
    return micro


def _interleave(t: Translation, stages: int, microbatches: int) -> None:
    repeats = t.figures.pipeline.repeats if t.figures.pipeline else 1
    layers, rest = divmod(t.flags["num_layers"], stages * repeats)
    if repeats == 1 or stages == 1:
        return
    if rest or microbatches < stages:
        t.differ(
            "CIRCULAR_REPEAT",
            "The stages are not interleaved. Megatron needs as many microbatches as stages for "
            "that, and equal chunks of layers.",
        )
        return
    t.flags["num_layers_per_virtual_pipeline_stage"] = layers
    if microbatches % stages:  # its groups of `stages` microbatches may leave no smaller one
        t.flags["microbatch_group_size_per_virtual_pipeline_stage"] = microbatches


def _shard_weights(t: Translation, stages: int, replicas: int) -> bool:
    """Pax shards weights over `data`, and copies them over `replica`. True: so does Megatron."""
    axes = t.figures.mesh.sizes if t.figures.mesh else {"replica": replicas, "data": 1}
    wanted, sharded = t.choices.fsdp, axes["data"] > 1
    if wanted and stages > 1:
        raise InputError("--fsdp is for a single stage. Add --pipeline-model-parallel-size 1.")
    if replicas == 1 or not (sharded or wanted):
        return False
    t.flags["use_distributed_optimizer"] = True
    if sharded and 1 < axes["replica"] < replicas and replicas % axes["replica"] == 0:
        t.flags["num_distributed_optimizer_instances"] = axes["replica"]
    copied = (
        "The data axis shards only the optimizer's state. Weights and gradients are copied, "
        "which takes more memory."
    )
    if stages > 1:
        t.differ("ICI_MESH_SHAPE", copied)
        return False
    if wanted is False or (wanted is None and t.choices.failslow_aware):
        cause = "--no-fsdp" if wanted is False else "--failslow-aware"
        t.differ(None, f"{cause} turns FSDP off. {copied} --fsdp restores it.")
        return False
    t.flags.update(
        use_megatron_fsdp=True,
        data_parallel_sharding_strategy="optim_grads_params",
        megatron_fsdp_main_grads_dtype="fp32",
        no_gradient_accumulation_fusion=True,
        ckpt_format="fsdp_dtensor",
    )
    return True


def _shard_sequences(t: Translation, shards: int) -> None:
    ours, wanted = shards > 1 and t.read("TRAINING_OPTIMIZED_SHARDING"), t.choices.sequence_parallel
    possible = shards > 1 and t.flags["seq_length"] % shards == 0
    if wanted and not possible:
        raise InputError(
            "--sequence-parallel needs two or more tensor shards that divide MAX_SEQ_LEN "
            f"({t.flags['seq_length']}), and there are {shards}. Leave it out, or set "
            "--tensor-model-parallel-size."
        )
    t.flags["sequence_parallel"] = possible and bool(ours if wanted is None else wanted)
    if ours and not t.flags["sequence_parallel"]:
        t.differ("TRAINING_OPTIMIZED_SHARDING", "Activations are not sharded between layers.")


def add_layout(t: Translation) -> tuple[Cluster, int]:
    """Returns the machines, and the number of data-parallel replicas on them."""
    t.covered(
        *("ICI_MESH_SHAPE", "DCN_MESH_SHAPE", "NUM_STAGES", "CIRCULAR_REPEAT"),
        *("MICROBATCH_SIZE", "NUM_MICROBATCHES"),
    )
    cluster, mesh = _cluster(t), t.figures.mesh
    axes = mesh.sizes if mesh else {}
    stages = t.choices.pipeline_model_parallel_size or axes.get("stage", 1)
    shards = t.choices.tensor_model_parallel_size or axes.get("mdl", 1)
    _require_stages(t, stages, cluster.gpus)
    _require_tensor_shards(t, shards, cluster.gpus // stages)
    replicas = cluster.gpus // stages // shards
    batch = _global_batch(t, cluster.gpus)
    micro = _micro_batch(t, batch, replicas)
    t.flags.update(
        tensor_model_parallel_size=shards,
        pipeline_model_parallel_size=stages,
        global_batch_size=batch,
        micro_batch_size=micro,
        distributed_backend=t.choices.distributed_backend,
    )
    name = mesh_attribute(t.spec.values)
    if mesh and (mesh.devices, axes.get("stage", 1), axes["mdl"]) != (cluster.gpus, stages, shards):
        t.differ(
            name,
            f"As you chose: {stages} stage(s), {replicas} replica(s) and {shards} tensor shard(s), "
            "at the same global batch.",
        )
    if cluster.per_node % shards:
        t.differ(
            name,
            f"Groups of {shards} tensor shards cross nodes of {cluster.per_node} GPUs, which is "
            "slow. --tensor-model-parallel-size sets another number.",
        )
    if mesh and max(mesh.dcn) > 1:
        t.differ("DCN_MESH_SHAPE", "Slices are merged. Tensor shards lie closest, stages farthest.")
    _interleave(t, stages, batch // replicas // micro)
    _shard_sequences(t, shards)
    if not _shard_weights(t, stages, replicas) and shards > 1:
        t.environment["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"  # Megatron insists, except under FSDP
    return cluster, replicas
