"""Runs in Megatron's environment: reads commands as JSON, and writes what Megatron makes of each.

The parsers, the checks, the schedule and the model are Megatron's. WORLD_SIZE and a GPU's
generation stand in for a cluster. The model is built whole, without storage or Transformer Engine.
"""

import dataclasses
import json
import os
import sys
import traceback
import types
from pathlib import Path
from unittest import mock

import torch
from megatron.core import parallel_state
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.training import argument_utils, arguments
from torch.distributed import run as torchrun

UNSHARDED = {
    **dict.fromkeys(("tensor_model_parallel_size", "pipeline_model_parallel_size"), 1),
    **dict.fromkeys(("tensor_parallel_num_weight_shards", "expert_tensor_parallel_size"), 1),
    "expert_tensor_parallel_num_weight_shards": 1,
    "tensor_parallel_num_sequence_shards": 1,
    **dict.fromkeys(("virtual_pipeline_model_parallel_size", "fp8"), None),
    **dict.fromkeys(("sequence_parallel", "perform_initialization", "overlap_p2p_comm"), False),
    **dict.fromkeys(("gradient_accumulation_fusion", "masked_softmax_fusion"), False),
    **dict.fromkeys(("use_cpu_initialization", "no_persist_layer_norm"), True),
    "transformer_impl": "local",
}


def count_params(args):
    model = argument_utils.gpt_config_from_args(types.SimpleNamespace(**vars(args) | UNSHARDED))
    with torch.device("meta"), mock.patch.dict(os.environ):  # it sets variables for its kernels
        built = model.get_builder_cls()(model).build_model(
            ProcessGroupCollection.use_mpu_process_groups()
        )
    return sum(weight.numel() for weight in built.parameters())


def rates(config, steps):
    """As Megatron's `get_optimizer_param_scheduler` sets it up."""
    shared = dataclasses.asdict(config.scheduler)
    schedule = OptimizerParamScheduler(
        types.SimpleNamespace(param_groups=[]),
        init_lr=shared["lr_warmup_init"],
        max_lr=config.optimizer.lr,
        min_lr=config.optimizer.min_lr,
        start_wd=shared["start_weight_decay"],
        end_wd=shared["end_weight_decay"],
        wd_incr_style=shared["weight_decay_incr_style"],
        **{name: shared[name] for name in ("lr_warmup_steps", "lr_decay_steps", "lr_decay_style")},
        **{n: shared[n] for n in ("wd_incr_steps", "wsd_decay_steps", "lr_wsd_decay_style")},
    )
    found = []
    for step in steps:
        schedule.num_steps = step * config.train.global_batch_size
        found.append(schedule.get_lr({}))
    return found


def judge(command, steps):
    launch = torchrun.get_args_parser().parse_args(command[1:])
    elastic, _, _ = torchrun.config_from_args(launch)
    os.environ["WORLD_SIZE"] = str(elastic.max_nodes * elastic.nproc_per_node)
    with mock.patch.object(sys, "argv", [launch.training_script, *launch.training_script_args]):
        args = arguments.validate_args(arguments.parse_args())
    args.apply_rope_fusion = False  # a kernel of Transformer Engine
    config = argument_utils.pretrain_cfg_container_from_args(
        args,
        argument_utils.gpt_config_from_args(args),
        data_cfg=argument_utils.gpt_data_config_from_args(args),
    )
    config.finalize()
    return {
        "torchrun": vars(launch),
        "args": vars(args),
        "rates": rates(config, steps),
        "params": lambda: count_params(args),
    }


def attempt(call, *given):
    try:
        return call(*given)
    except (Exception, SystemExit):
        return {"error": traceback.format_exc()}


def main(asked, answered):
    results = {}
    for name, case in json.loads(Path(asked).read_text()).items():
        with (
            mock.patch.dict(os.environ, case["environment"]),
            mock.patch.object(arguments, "get_device_arch_version", return_value=9),  # Hopper
        ):
            results[name] = attempt(judge, case["command"], case["steps"])
    # Only now, since the checks above would take this group's size for the cluster's.
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    parallel_state.initialize_model_parallel()
    for result in results.values():
        if "params" in result:
            result["params"] = attempt(result["params"])
    Path(answered).write_text(json.dumps(results, default=str))


if __name__ == "__main__":
    main(*sys.argv[1:])
