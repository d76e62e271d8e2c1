"""The terms in which the rest of the catalog is written. They depend on no table of it."""
