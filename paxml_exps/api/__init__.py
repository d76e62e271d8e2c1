"""The Python API. Its names are imported from `paxml_exps` itself."""
