"""The makeup that a run will have, as far as it can be told without Pax and without its hosts."""

from collections.abc import Callable

from paxml_exps.catalog import inputs
from paxml_exps.catalog.checked import CheckedExperiment
from paxml_exps.catalog.spec import Spec
from paxml_exps.data.readers.corpus import C4_VALIDATION
from paxml_exps.formats.record import Input, Makeup
from paxml_exps.provenance import makeup
from paxml_exps.training.conditions import tokenizer

Sees = Callable[[str], bool]  # whether a path here is the one that the run will read


def sees_tokenizer(spec: Spec, sees: Sees) -> bool:
    if not spec.reads_data:
        return False
    chosen = inputs.chosen_inputs(spec.values, spec.overrides).tokenizer
    return chosen in inputs.PIECES or sees(chosen)


def of(checked: CheckedExperiment, sees: Sees) -> Makeup:
    """Works out the makeup. The digests of raw files are left to the run itself."""
    spec, figures = checked.spec, checked.require_figures()
    known = makeup.of_spec(spec)
    attributes = makeup.of_spec(spec.as_stated()).attributes
    data, validation = None, {}
    if spec.reads_data:
        chosen = inputs.chosen_inputs(spec.values, spec.overrides)
        corpora = inputs.chosen_corpora(spec.values, spec.overrides)
        attributes["TOKENIZER"] = chosen.tokenizer
        attributes["DATA"] = spec.attributes["DATA"] if len(corpora) > 1 else chosen.data
        stores = [s for path in corpora.values() if (s := inputs.whole_store(path)) and sees(path)]
        if stores and len(stores) == len(corpora):
            data = " ".join(store.train.digest for store in stores)
            if spec.values.EVAL_INTERVAL_STEPS and not spec.values.EVAL_MIXTURE:
                names = corpora if len(stores) > 1 else [C4_VALIDATION]
                validation = {n: s.validation.digest for n, s in zip(names, stores, strict=True)}
    digest = tokenizer.digest_of(spec) if sees_tokenizer(spec, sees) else None
    batches = Input(figures.global_batch, figures.seq_len, data, digest)
    return known.replaced(attributes=attributes, input=batches, validation=validation)
