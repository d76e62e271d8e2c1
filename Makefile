# Each target does its own set-up. PYTHON and VENV choose another environment:
#   make test PYTHON=python3.12 VENV=.venv312
PYTHON ?= $(shell scripts/find-python)
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
PYTEST := $(BIN)/pytest --numprocesses 2 --dist worksteal

.PHONY: install demo test test-families test-slow lint generated lock

install: $(INSTALLED)
	@$(BIN)/paxml-exps setup

$(INSTALLED): pyproject.toml $(wildcard requirements/*.txt)
	scripts/install "$(PYTHON)" "$(VENV)"
	@touch $@

demo: install
	$(BIN)/paxml-exps run C4SpmdGpt3Tiny --data demo --tokenizer demo \
		--job-dir runs/demo --fresh --set VOCAB_SIZE=1024 --set EVAL_INTERVAL_STEPS=50

test: install
	$(PYTEST)

test-families: install
	$(PYTEST) -m families

test-slow: install
	$(PYTEST) -m slow

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# After a change to an experiment class.
generated: install
	$(BIN)/python -m paxml_exps.inspection.generate
	$(BIN)/paxml-exps golden --dir tests/golden

# Needs uv.
lock:
	for version in 3.10 3.11 3.12 3.13; do \
		uv pip compile --quiet --python-version $$version --python-platform x86_64-manylinux_2_31 \
			--extra dev --generate-hashes --no-header --no-annotate pyproject.toml \
			--output-file requirements/python$$version.txt || exit; \
	done
