"""Finding users' files, and reading their documents."""
