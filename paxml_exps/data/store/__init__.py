"""Token stores: writing them, and reading them."""
