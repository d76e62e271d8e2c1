"""The tables behind `attributes.ATTRIBUTES`: group, then name, then type and meaning."""
