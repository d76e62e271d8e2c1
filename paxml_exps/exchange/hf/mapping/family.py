"""The base class of the families: all that import and export ask of a model_type."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence

from paxml_exps.catalog.attributes import ATTRIBUTES, Fact
from paxml_exps.catalog.spec import Trait
from paxml_exps.catalog.terms.value_types import BOOL, COUNT
from paxml_exps.exchange.hf.decoder import Decoder
from paxml_exps.exchange.hf.mapping.config import Config, Key
from paxml_exps.exchange.hf.mapping.places import Place

EXACT_GELU = "paxml_exps.modeling.activations.ExactGELU"
Values = dict[str, object]  # attributes by their names, or the keys of a config


@dataclasses.dataclass(frozen=True)
class Gguf:
    """What llama.cpp builds into a family, whatever its config says.

    Attributes:
        activation: The ACTIVATION_CLS that it computes.
        windows: The WINDOW_PATTERN that it computes.
        scalings: The types of ROPE_SCALING that it applies.
        theta: The only ROPE_THETA that it has, if it reads none.
        is_tied: It has no separate embedding.
        scales_by_width_at: With this many layers, it scales queries by the width over the heads.
    """

    activation: str = "SiLU"
    windows: str = "G"
    scalings: tuple[str, ...] = ("linear", "yarn")
    theta: float | None = None
    is_tied: bool = False
    scales_by_width_at: int | None = None


class Family:
    """A subclass states its facts as class attributes, and extends a method where they fall short.

    A family never lists what it cannot express. An export writes the config and reads it back, and
    any attribute that comes back changed makes the family unfit.

    Attributes:
        model_type: The name that config.json gives the family.
        architecture: The class in transformers that an export names.
        recipe: The recipe that its models are built on.
        defaults: The keys that it reads, each with transformers' value for a config without it.
        keys: The attribute behind each key. Only those that are in `defaults` count.
        aliases: Other names of keys, each with the name that `defaults` has.
        fixed: The attributes that all of its models have.
        plain: Keys that change the model in a way that the recipes lack, each with the value
            that does not.
        activations: The ACTIVATION_CLS for each of transformers' names.
        places: Where each weight lies among the tensors.
        other_places: Where an import also finds some weights.
        prefix: What the name of every tensor but the head's starts with.
        layers: What the names of the layers' tensors start with, before the layer's number.
        pads: Attributes in `fixed` that a model may lack. Zeros then stand for their weights.
        sheds: Attributes in `fixed` that an earlier release's imports do not have. Such a model
            still fits the family, and has the weights in `lacks`.
        lacks: Weights of ours that it has no tensor for, each with what a message calls it. They
            were imported as zeros, and a model that has learnt one is exported as another family.
        is_offered: Every export may take it. Otherwise only that of a model imported from it does.
        imported_as: The model_type that an import records, if it is another.
        has_gpt2s_tokenizer: Its vocab.json and merges.txt split text as GPT-2's do.
        gguf: What llama.cpp makes of it. With None, an export says nothing about llama.cpp.
    """

    model_type: str
    architecture: str
    recipe = Trait.LLAMA
    defaults: Mapping[str, object]
    keys: Mapping[str, Key] = {
        "vocab_size": Key("VOCAB_SIZE", COUNT),
        "tie_word_embeddings": Key(
            "SEPARATE_EMBEDDING",
            BOOL,
            lambda config: not config.values["tie_word_embeddings"],
            lambda decoder: not decoder.values.SEPARATE_EMBEDDING,
        ),
    }
    aliases: Mapping[str, str] = {}
    fixed: Mapping[str, object] = {}
    plain: Mapping[str, object] = {
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "add_cross_attention": False,
        "mlp_bias": False,
        "partial_rotary_factor": 1,
        "is_causal": True,
        "use_bidirectional_attention": False,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
        "per_layer_config": {},
        "pruned_heads": {},
        "auto_map": None,
    }
    activations: Mapping[str, str] = {
        **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_fast"), "GELU"),
        **dict.fromkeys(("gelu", "gelu_python"), EXACT_GELU),
        **dict.fromkeys(("silu", "swish"), "SiLU"),
        "relu": "ReLU",
        "relu2": "SquaredReLU",
        "relu6": "ReLU6",
        "sigmoid": "Sigmoid",
        "tanh": "Tanh",
        "linear": "Identity",
    }
    places: Mapping[str, Place]
    other_places: Mapping[str, Place] = {}
    prefix = "model."
    layers = "model.layers"
    pads: tuple[str, ...] = ()
    sheds: tuple[str, ...] = ()
    lacks: Mapping[str, str] = {}
    is_offered = True
    imported_as: str | None = None
    has_gpt2s_tokenizer = False
    gguf: Gguf | None = None

    def _own_keys(self) -> dict[str, Key]:
        return {name: key for name, key in self.keys.items() if name in self.defaults}

    def config(self, values: Mapping[str, object], source: str) -> Config:
        """Returns the keys of a file with their defaults, under the names that `read` uses."""
        renamed = {key: values[old] for old, key in self.aliases.items() if old in values}
        config = Config({**self.defaults, **values, **renamed}, source)
        config.require(self.plain, config.values)
        return config

    def read(self, config: Config) -> Values:
        """Returns the attributes of a config, and adds what they leave out to `config.beyond`."""
        attributes = dict(self.fixed)
        for name, key in self._own_keys().items():
            value = config.get(name, key.type)
            if key.attribute == "ACTIVATION_CLS":
                if value not in self.activations:
                    config.beyond.append(f"{name} = {value!r}")
                value = self.activations.get(value)
            attributes[key.attribute] = key.read(config) if key.read else value
        return attributes

    def write(self, decoder: Decoder) -> Values:
        """Returns the config of any model of its recipe, as nearly as the family expresses it."""
        config: Values = {"model_type": self.model_type, "architectures": [self.architecture]}
        for name, key in self._own_keys().items():
            value = key.write(decoder) if key.write else getattr(decoder.values, key.attribute)
            if key.attribute == "ACTIVATION_CLS":
                names = (str(self.defaults[name]), *self.activations)
                value = next((n for n in names if self.activations.get(n) == value), None)
            elif isinstance(value, int) and key.type.accepts(math.pi) and not key.write:
                value = float(value)  # transformers 5 refuses a whole number for a float
            config[name] = value if key.type.accepts(value) else self.defaults[name]
        return config

    def differing(self, decoder: Decoder, read_back: Decoder) -> list[str]:
        """Returns the attributes in which the family's nearest model computes something else."""
        free = {"SCALE_EMBEDDING", *self.pads}  # an export folds that scale into the weights
        return [
            name
            for name in {**decoder.attributes, **read_back.attributes}
            if name not in free
            and Fact.SAME_SCORES not in ATTRIBUTES[name].facts
            and getattr(decoder.values, name) != getattr(read_back.values, name)
        ]

    def obstacles(self, decoder: Decoder) -> Iterator[str]:
        """Yields a line for each thing that a config can state and transformers cannot compute."""
        yield from ()

    def places_in(self, decoder: Decoder, layer: int | None) -> Mapping[str, Place]:
        """Returns the places of one layer's weights, or with None of those outside the layers."""
        return self.places

    def wanted(self, names: Sequence[str], decoder: Decoder, source: str) -> list[str]:
        """Returns the saved tensors that belong to the model. The others are left out."""
        return [name for name in names if not name.endswith(".inv_freq")]  # old releases save it

    def full_name(self, name: str) -> str:
        """A model that was saved without its head, as GPT-2 was, has no prefix."""
        return name if name.startswith((self.prefix, "lm_head.")) else self.prefix + name

    def windows_in_4_51(self, config: Mapping[str, object]) -> str | None:
        """Returns the WINDOW_PATTERN that transformers 4.51, which has no layer_types, computes.

        None stands for a family that the release does not know, and so refuses by itself.
        """
        return "L"

    def beyond_4_51(self, decoder: Decoder) -> Iterator[str]:
        """Yields any further attribute whose value transformers 4.51 cannot express."""
        yield from ()
