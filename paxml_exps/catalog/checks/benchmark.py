"""The rules of MLPerf's Llama 3.1 8B benchmark.

A run that breaks one still trains, and its log puts it in the open division.
"""

from collections.abc import Iterator

from paxml_exps.catalog import index, inputs, mlperf
from paxml_exps.catalog.attributes import ATTRIBUTES, Fact
from paxml_exps.catalog.attributes.tokenizers import LLAMA3
from paxml_exps.catalog.mesh import global_batch
from paxml_exps.catalog.spec import Spec, Trait
from paxml_exps.catalog.terms.finding import Finding, warning


def _required(spec: Spec, batch: int) -> dict[str, object]:
    model = next(each for each in index.built_in() if each.name == "Llama31_8B").attributes
    rows = {name: ATTRIBUTES[name] for name in model}
    free = {Fact.ARRANGEMENT, Fact.SAME_SCORES}
    return {
        **{n: model[n] for n, row in rows.items() if row.group == "Model" and not row.facts & free},
        **mlperf.LLAMA_RULES,
        "LR_COS_DECAY_START": spec.values.LR_COS_WARMUP,
        "EVAL_INTERVAL_STEPS": mlperf.llama_eval_interval(batch),
    }


def llama_rules(spec: Spec) -> Iterator[Finding]:
    if not spec.has(Trait.MLPERF_LLAMA) or not (batch := global_batch(a := spec.values)):
        return
    for name, required in _required(spec, batch).items():
        if (value := getattr(a, name)) != required:
            yield warning(
                name,
                f"{name} is {value}, but for a global batch of {batch} MLPerf's rules ask for "
                f"{name}={required}.",
            )
    each, wanted = global_batch(a, training=False) or batch, mlperf.LLAMA_EVAL_SEQUENCES
    if wanted != a.EVAL_STEPS * each:
        fix = f"EVAL_STEPS={wanted // each}" if wanted % each == 0 else "a batch that divides that"
        yield warning(
            "EVAL_STEPS",
            f"EVAL_STEPS is {a.EVAL_STEPS}, with batches of {each}, but MLPerf validates on the "
            f"first {wanted:,} sequences. Use {fix}.",
        )
    if spec.has(Trait.CUSTOM):
        yield warning(
            None,
            f"The code of {spec.name} cannot be held against MLPerf's rules, so its log says "
            '"open". For "closed", use attributes alone.',
        )
    yield from _data_rules(spec)


def _data_rules(spec: Spec) -> Iterator[Finding]:
    a, off_target = spec.values, "so its losses cannot be held against the target."
    rule = "MLPerf trains on C4's shards 768 to 1,023 alone, which have 91.2M documents."
    store = inputs.whole_store(data := inputs.chosen_inputs(a, spec.overrides).data)
    is_other = store and not (store.is_of_c4 and store.train.documents in mlperf.LLAMA_DOCUMENTS)
    if is_other or spec.is_mixture or a.TRAIN_MIXTURE or a.EVAL_MIXTURE:
        yield warning("DATA", f"{rule} This run's data is something else, {off_target}")
    elif data and not store:
        yield warning("DATA", f"{rule} {data} is no token store within reach, so it is unchecked.")
    if store and (pieces := store.tokenizer.pieces) != (wanted := inputs.PIECES[LLAMA3]):
        yield warning(
            "TOKENIZER",
            f"MLPerf uses Llama 3.1's tokenizer of {wanted:,} pieces. This run's has "
            f"{pieces:,}, {off_target}",
        )
    if store and store.separators:
        yield warning(
            "DATA",
            f"MLPerf's documents have no BOS or EOS. Those of {data} do, {off_target} Prepare it "
            "with --no-bos --no-eos.",
        )
