"""A model as a list of layers. `table.py` names the kinds in `kinds/` that make them up."""
