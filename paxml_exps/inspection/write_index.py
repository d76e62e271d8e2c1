"""`python -m paxml_exps.inspection.write_index` regenerates the index of built-in experiments."""

from paxml import experiment_registry

from paxml_exps import params
from paxml_exps.catalog import index
from paxml_exps.catalog.describe import describe


def current_index() -> str:
    params.register_all()
    classes = experiment_registry.get_all().values()
    return index.render(
        describe(cls()) for module in params.MODULES for cls in classes if cls.__module__ == module
    )


if __name__ == "__main__":
    index.INDEX_FILE.write_text(current_index(), encoding="utf-8")
