"""Rules about the model's own shape."""

import types
from collections.abc import Iterator

from paxml_exps.catalog import inputs
from paxml_exps.catalog.attributes import lenient
from paxml_exps.catalog.layers import repeats, table
from paxml_exps.catalog.layers.kind import Surroundings
from paxml_exps.catalog.layers.shared_rows import Sizes
from paxml_exps.catalog.mesh import Role, declared_mesh
from paxml_exps.catalog.parametrization import refusals
from paxml_exps.catalog.spec import Spec, Trait
from paxml_exps.catalog.terms.finding import (
    Finding,
    divisors_near,
    either,
    error,
    multiples_near,
    warning,
)

_PADDING = 1.1  # a vocabulary is often rounded up by this much, to suit a mesh


def heads(spec: Spec) -> Iterator[Finding]:
    if not spec.has(Trait.TRANSFORMER):
        return
    a = spec.values
    is_from_code = spec.stated.keys() & {"MODEL_DIMS", "NUM_HEADS", "DIMS_PER_HEAD"}
    if is_from_code and getattr(a, "DIMS_PER_HEAD", None):
        return  # only Pax's builder asks that such heads add up to the width
    width, count = a.MODEL_DIMS, a.NUM_HEADS
    each = a.DIMS_PER_HEAD if spec.has(Trait.SPMD) else None
    name, value = ("NUM_HEADS", count) if count else ("DIMS_PER_HEAD", each)
    if value is None:
        yield error("NUM_HEADS", f"NUM_HEADS is None. Set it to a divisor of MODEL_DIMS ({width}).")
    elif count and each and spec.has(Trait.LLAMA):  # whose heads may have a width of their own
        if a.USE_ROTARY_POSITION_EMB and each % 2:
            yield error(
                "DIMS_PER_HEAD", f"Rotary embeddings need an even DIMS_PER_HEAD, not {each}."
            )
    elif count and each and count * each != width:
        fixes = [f"NUM_HEADS={width // each}"] * (width % each == 0)
        fixes += [f"DIMS_PER_HEAD={width // count}"] * (width % count == 0)
        yield error(
            "NUM_HEADS",
            f"NUM_HEADS ({count}) x DIMS_PER_HEAD ({each}) is {count * each}, not MODEL_DIMS "
            f"({width}). Use {either([*fixes, f'MODEL_DIMS={count * each}'])}.",
        )
    elif width % value:
        yield error(
            name,
            f"{name} ({value}) does not divide MODEL_DIMS ({width}). "
            f"Use {name}={either(divisors_near(value, width))}, "
            f"or MODEL_DIMS={either(multiples_near(width, value))}.",
        )
    elif spec.has(Trait.SPMD) and a.USE_ROTARY_POSITION_EMB and width // Sizes(a).heads % 2:
        yield error(
            "USE_ROTARY_POSITION_EMB",
            f"USE_ROTARY_POSITION_EMB needs heads of even width, not {width // Sizes(a).heads}. "
            f"Use MODEL_DIMS={width + Sizes(a).heads}.",
        )


def key_heads(spec: Spec) -> Iterator[Finding]:
    a = spec.values
    if not spec.has(Trait.LLAMA) or a.NUM_KV_HEADS in (None, count := Sizes(a).heads):
        return
    if count % a.NUM_KV_HEADS:
        yield error(
            "NUM_KV_HEADS",
            f"NUM_KV_HEADS ({a.NUM_KV_HEADS}) does not divide the {count} query heads. "
            f"Use NUM_KV_HEADS={either(divisors_near(a.NUM_KV_HEADS, count))}.",
        )
    for name in ("COMBINE_QKV", "ENABLE_DCONV", "RELATIVE_BIAS"):
        if getattr(a, name):
            yield error(
                name,
                f"{name} needs a key head for each of the {count} query heads, not "
                f"{a.NUM_KV_HEADS}. Use {name}=False or NUM_KV_HEADS=None.",
            )


def kinds(spec: Spec) -> Iterator[Finding]:
    """The checks of the parametrization, and of each kind of layer, which sees its own recipe."""
    if not spec.has(Trait.TRANSFORMER):
        return
    mesh = declared_mesh(spec.values) if spec.has(Trait.SPMD) else None
    splits = mesh.splits if mesh else dict.fromkeys(Role, 1)
    around = Surroundings(splits, is_pipelined=spec.has(Trait.PIPELINE))
    foreign = {n for kind in table.KINDS.values() if not spec.has(kind.FAMILY) for n in kind.rows()}
    a = types.SimpleNamespace(**{n: v for n, v in vars(spec.values).items() if n not in foreign})
    measured = spec.built.measured if spec.built else {}
    for name, kind in table.KINDS.items():
        yield from kind(a, measured.get(name)).check(around)
    yield from refusals.findings(spec)


def stages_alike(spec: Spec) -> Iterator[Finding]:
    """Praxis runs one stage's code on all of them."""
    if not spec.has(Trait.PIPELINE):
        return
    a = spec.values
    each = a.NUM_LAYERS // (a.NUM_STAGES * a.CIRCULAR_REPEAT)
    for kind in table.chosen_by(a, spec.traits):
        if each % (period := repeats.period(kind.variants())):
            yield error(
                kind.VARIES_BY,
                f"A pipeline's stages must be alike, but each has {each} layers, and those of "
                f"{kind.VARIES_BY} repeat every {period}. Use a pattern whose length divides "
                f"{each}, or no pipeline.",
            )
        elif kind.needs_own_stack and not a.USE_REPEATED_LAYER:
            yield error(
                "USE_REPEATED_LAYER",
                f"Praxis's pipeline takes the stack that {kind.VARIES_BY} needs only inside a "
                "scan. Use USE_REPEATED_LAYER=True.",
            )


def positions(spec: Spec) -> Iterator[Finding]:
    if not spec.has(Trait.SPMD):
        return
    a = spec.values
    length = getattr(a, "MAX_SEQ_LEN", 0)
    if a.TRAINABLE_POSITION_EMB and length > a.TRAINABLE_PE_MAX_SEQ_LEN:
        yield error(
            "MAX_SEQ_LEN",
            f"MAX_SEQ_LEN ({length}) is over the {a.TRAINABLE_PE_MAX_SEQ_LEN} learned positions. "
            f"Use TRAINABLE_PE_MAX_SEQ_LEN={length}.",
        )
    if a.RELATIVE_BIAS and a.USE_ROTARY_POSITION_EMB:
        yield error(
            "RELATIVE_BIAS",
            "RELATIVE_BIAS and USE_ROTARY_POSITION_EMB exclude each other. Set one to False.",
        )
    yield from _flash_attention(spec)
    yield from _offloading(spec)


def _flash_attention(spec: Spec) -> Iterator[Finding]:
    a = spec.values
    if getattr(a, "ATTENTION", None) != "flash":
        return
    if a.RELATIVE_BIAS:
        yield error(
            "ATTENTION",
            "ATTENTION='flash' cannot add RELATIVE_BIAS to the logits. "
            "Use ATTENTION='plain' or RELATIVE_BIAS=False.",
        )
    if a.DROPOUT_PROB:
        yield error(
            "ATTENTION",
            f"ATTENTION='flash' cannot apply DROPOUT_PROB ({a.DROPOUT_PROB}) to attention's "
            "probabilities. Use ATTENTION='plain' or DROPOUT_PROB=0.",
        )


def _offloading(spec: Spec) -> Iterator[Finding]:
    a, name = lenient(spec.values), "OFFLOAD_ACTIVATIONS"
    if not (a.OFFLOAD_ACTIVATIONS and spec.has(Trait.SPMD) and spec.settings[name].declared):
        return
    projections = {"query", "key", "value"} & set(a.OFFLOAD_ACTIVATIONS)
    if projections and a.USE_FP8 and not a.COMBINE_QKV:
        yield error(
            name,
            "With USE_FP8, queries, keys and values can be offloaded only under COMBINE_QKV. "
            f"Take them out of {name}.",
        )
    if a.COMBINE_QKV and 0 < len(projections) < 3:
        yield warning(
            name,
            "Under COMBINE_QKV one product makes the queries, keys and values, so offloading only "
            f"some of them saves nothing. Put all three in {name}, or none.",
        )
    if "gate" in a.OFFLOAD_ACTIVATIONS and not a.USE_GATED_ACTIVATION:
        yield warning(
            name, f"{name} has 'gate', but USE_GATED_ACTIVATION is False. Take it out of the list."
        )


def mlp_widths(spec: Spec) -> Iterator[Finding]:
    a = spec.values
    if spec.has(Trait.MLP) and a.OUTPUT_DIM != a.INPUT_DIM:
        yield error(
            "OUTPUT_DIM",
            f"OUTPUT_DIM ({a.OUTPUT_DIM}) feeds the softmax that embeds the input. "
            f"Use OUTPUT_DIM={a.INPUT_DIM}, as INPUT_DIM.",
        )


def vocabulary(spec: Spec) -> Iterator[Finding]:
    if not spec.has(Trait.C4) or spec.has(Trait.OWN_INPUT):
        return
    if spec.values.MAX_SEQ_LEN < 2:
        yield error("MAX_SEQ_LEN", "MAX_SEQ_LEN is 1, which leaves no token to predict. Use 128.")
    if not spec.values.TRAIN_MIXTURE:
        yield from tokenizer_fit(inputs.chosen_inputs(spec.values, spec.overrides))


def tokenizer_fit(chosen: inputs.Inputs) -> Iterator[Finding]:
    if inputs.problem_in_bucket(chosen.data):  # it may be a store, which brings its own
        return
    pieces = inputs.count_pieces(chosen.tokenizer)
    if pieces and chosen.vocab_size and pieces > chosen.vocab_size:
        yield error("VOCAB_SIZE", inputs.too_small(chosen.vocab_size, pieces, chosen.tokenizer))
    if pieces and chosen.vocab_size and chosen.vocab_size > _PADDING * pieces + 1024:
        yield warning(
            "VOCAB_SIZE",
            f"VOCAB_SIZE is {chosen.vocab_size:,}, but the tokenizer ({chosen.tokenizer}) has only "
            f"{pieces:,} pieces, so {1 - pieces / chosen.vocab_size:.0%} of the embedding and the "
            "logits stand for no token. If that is the right tokenizer, "
            f"VOCAB_SIZE={multiples_near(pieces - 1, 128)[-1]} is enough.",
        )
    if pieces is None and "://" not in chosen.tokenizer:
        yield warning(
            "TOKENIZER",
            f"TOKENIZER ({chosen.tokenizer}) is no SentencePiece model on this machine, so it is "
            "not held against VOCAB_SIZE. Pass a copy as --tokenizer.",
        )
