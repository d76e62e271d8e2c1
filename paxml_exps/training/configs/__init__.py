"""Finding the parts of a real config, and reading facts and attributes from them."""
