"""How far our formulas for a transformer hold for a real one, judged by its config and weights."""

import functools
import math
import types
from typing import cast

import jax
from praxis import base_layer, layers, pax_fiddle, pytypes
from praxis.layers import grouped_query_attention, multi_query_attention, transformer_models

from paxml_exps.catalog import shape
from paxml_exps.catalog.attributes import Attributes
from paxml_exps.catalog.mesh import AXES, PIPELINE_AXES, ROLES, Role
from paxml_exps.catalog.shape import Shape
from paxml_exps.modeling import kinds
from paxml_exps.modeling.optimizers.stacks import stacks_of
from paxml_exps.training.configs.built_attributes import model_attributes
from paxml_exps.training.configs.config_facts import real_mesh
from paxml_exps.training.configs.config_parts import is_a, stack_of

_ATTENTIONS = (
    layers.DotProductAttention,
    grouped_query_attention.GroupedQueryAttention,
    multi_query_attention.MultiQueryDotProductAttention,
)
_OURS = "paxml_exps.modeling."
_WINDOWS = ("left_context", "local_window_size")
_LARGE = 2**26  # weights; fewer may stay whole on every device, and hardly count


class RealTransformer:
    def __init__(
        self, task_p: pax_fiddle.Config, variables: pytypes.NestedHParams, seq_len: int | None
    ) -> None:
        self.attributes = model_attributes(task_p)
        length = {"MAX_SEQ_LEN": seq_len}
        self._a = cast(Attributes, types.SimpleNamespace(**self.attributes | length))
        self._task_p, self._stack = task_p, stack_of(task_p)[2]
        stacks = jax.tree.leaves(stacks_of(variables[base_layer.PARAMS]))
        self._matrices = [stack for stack in stacks if len(stack.shape) == 2]
        self.measured = {
            cls.__name__: found
            for cls, measure in kinds.having("measure")
            if self.attributes and (found := measure(task_p, variables, cls(self._a))) is not None
        }

    @functools.cached_property
    def _shape(self) -> Shape:
        return Shape.of(self._a, measured=self.measured)

    def _expert_layers(self) -> int:
        stack = self._stack
        in_stack = sum(index in (stack.moe_layers or ()) for index in range(stack.num_layers))
        return in_stack * self._a.NUM_LAYERS // stack.num_layers

    def _with_experts(self, chosen: int) -> int:
        """The weights that a router and `chosen` experts add, in place of dense blocks."""
        if not (count := self._expert_layers()):
            return 0
        a, block = self._a, self._stack.moe_layer_tpl
        expert = (2 + block.use_gated_activation) * (block.hidden_dims or a.HIDDEN_DIMS)
        dense = (2 + a.USE_GATED_ACTIVATION) * a.HIDDEN_DIMS
        return count * a.MODEL_DIMS * (self._stack.num_experts + chosen * expert - dense)

    def _uncounted(self) -> str | None:
        """What keeps formulas from counting its FLOPs."""
        if not self.attributes:
            return "a model other than Praxis's TransformerLm"
        if "ATTENTION" not in self.attributes:
            return "layers of several kinds, or of its own kind"
        attention = self._stack.transformer_layer_params_tpl.tr_atten_tpl
        is_known = is_a(attention, *_ATTENTIONS) or attention.cls.__module__.startswith(_OURS)
        if not is_known or any(getattr(attention, name, None) for name in _WINDOWS):
            return f"attention of another kind ({attention.cls.__name__})"
        real = sum(math.prod(matrix.weight.full_shape) for matrix in self._matrices)
        counted = sum(matrix.count for matrix in self._shape.matrices)
        counted += self._with_experts(self._stack.num_experts)
        if not math.isclose(real, counted, rel_tol=shape.SAME_MODEL):
            return f"{real:,} weights in matrices, where a transformer of its shape has {counted:,}"
        return None

    def flops_per_token(self, seq_len: int) -> int | None:
        if self._uncounted() or (self._expert_layers() and self._stack.gating_func != "top2"):
            return None
        return self._shape.flops_per_token(seq_len) + 6 * self._with_experts(2)

    def active_params(self, params: int) -> int | None:
        if "ATTENTION" not in self.attributes or not self._shape.most_parts(Role.EXPERTS):
            return None
        return params - self._shape.params + self._shape.active_params

    def unmodelled(self) -> str | None:
        """What keeps formulas from estimating its memory and speed."""
        if self.attributes and (count := self._expert_layers()):
            return f"a mixture of {self._stack.num_experts} experts in {count} layer(s)"
        if reason := self._uncounted():
            return reason
        if self._task_p.model.lm_tpl.model_type != transformer_models.LanguageModelType.CAUSAL:
            return "attention that is not causal"
        if (mesh := real_mesh(self._task_p.model)) is None:
            return None
        needed = PIPELINE_AXES if "NUM_STAGES" in self.attributes else AXES
        if mesh.axes != tuple(a for a in ROLES if a in needed or (a in mesh.axes and a != "stage")):
            return f"a mesh with the axes {', '.join(mesh.axes)}"
        for axis, role in {"data": Role.WEIGHTS, "mdl": Role.TENSOR}.items():
            whole = sum(
                math.prod(matrix.weight.full_shape)
                for matrix in self._matrices
                if matrix.decays  # so it is a layer's
                and axis not in jax.tree.leaves(matrix.weight.full_split_dims_mapping)
            )
            whole -= sum(  # these are known to the formulas
                matrix.count
                for matrix in self._shape.matrices
                if matrix.layers and all(each is not role for _, each in matrix.dimensions)
            )
            if mesh.sizes[axis] > 1 and whole > _LARGE:
                return f"{whole:,} weights in layers that the mesh's {axis} axis does not split"
        return None
