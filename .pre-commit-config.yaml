# The hooks run the checkout's own locked tools, so they agree with `make lint`.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types: [python]
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: ^paxml_exps/.*\.py$
        pass_filenames: false
      - id: import-linter
        name: import-linter
        entry: .venv/bin/lint-imports
        language: system
        files: ^(paxml_exps/.*\.py|pyproject\.toml)$
        pass_filenames: false
      - id: lint-scripts
        name: shellcheck, hadolint and actionlint
        entry: make lint-scripts
        language: system
        files: ^(\.ci|\.github|docker|scripts)/
        pass_filenames: false
