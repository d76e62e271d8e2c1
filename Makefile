# Each target does its own set-up. PYTHON and VENV choose another environment:
#   make test PYTHON=python3.12 VENV=.venv312
PYTHON ?= $(shell scripts/find-python)
VENV ?= .venv
ROUNDS ?= 3
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
PYTEST := $(BIN)/pytest --numprocesses 2
# Tests of generated scripts use shellcheck, once `make lint` has put it here.
LINTERS := $(VENV)/linters
export PATH := $(abspath $(LINTERS))/bin:$(PATH)

.PHONY: install demo test test-long test-slow test-compiler test-gcloud test-slurm bench lint generated lock

install: $(INSTALLED)
	@$(BIN)/paxml-exps setup

$(INSTALLED): pyproject.toml $(wildcard requirements/python*.txt)
	scripts/install "$(PYTHON)" "$(VENV)"
	@touch $@

demo: install
	$(BIN)/paxml-exps run C4SpmdGpt3Tiny --data demo --tokenizer demo \
		--job-dir runs/demo --fresh --set VOCAB_SIZE=1024 --set EVAL_INTERVAL_STEPS=50

test: install
	$(PYTEST)

test-long: install
	$(PYTEST) -m '(families or faults) and not slow'

test-slow: install
	$(PYTEST) --dist worksteal -m slow

# libtpu is in no main lock, since plain paxml.main would load it. This takes it out again.
test-compiler: install
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-deps --require-hashes \
		-r requirements/libtpu-python$$($(BIN)/python -c 'import sys; print("%d.%d" % sys.version_info[:2])').txt
	$(BIN)/pytest -m compiler; status=$$?; $(BIN)/python -m pip uninstall --quiet --yes libtpu; exit $$status

test-gcloud: install
	scripts/with-gcloud $(BIN)/pytest -m gcloud tests/launch
	$(BIN)/pytest -m downloads tests/launch

# make test-gke CRD=jobset.x-k8s.io_jobsets.yaml
GKE_TOOLS ?= $(VENV)/gke
.PHONY: test-gke
test-gke: install
	scripts/with-kubernetes "$(GKE_TOOLS)" "$(CRD)" $(BIN)/pytest -m gke tests/launch/test_real_kubernetes.py

test-slurm: install
	scripts/with-slurm $(BIN)/pytest -m slurm tests/launch

.PHONY: test-megatron
test-megatron: install
	scripts/install-megatron "$(VENV)/megatron"
	MEGATRON_PYTHON="$(VENV)/megatron/bin/python" $(BIN)/pytest -m megatron tests/launch

PEERS = torch==2.13.0 transformers==5.27.1 peft==0.22.0 trl==1.21.0

# Against transformers, which gets an environment of its own. HELLASWAG=FILE also scores GPT-2.
# Two releases of transformers 4 go into folders within it, and use its PyTorch.
# PyPI's PyTorch brings CUDA. For a CPU build, point PIP_EXTRA_INDEX_URL at PyTorch's CPU index.
.PHONY: test-hf
test-hf: install
	test -x $(VENV)/transformers/bin/pip || $(BIN)/python -m venv $(VENV)/transformers
	$(VENV)/transformers/bin/pip install --quiet --disable-pip-version-check $(PEERS)
	for release in 4.51.3 4.57.6; do \
		test -d $(VENV)/transformers/older/$$release/transformers || \
		$(VENV)/transformers/bin/pip install --quiet --disable-pip-version-check --no-warn-conflicts \
			--target $(VENV)/transformers/older/$$release transformers==$$release || exit 1; \
	done
	TRANSFORMERS_PYTHON=$(abspath $(VENV))/transformers/bin/python HELLASWAG="$(HELLASWAG)" \
		$(BIN)/pytest -m hf -rsP --show-capture=stdout tests/exchange

# lm-eval is in no lock, so Pax gets a second environment with it. The comparison is as above.
.PHONY: test-harness
test-harness: install
	$(MAKE) install VENV=$(VENV)/harness
	$(VENV)/harness/bin/python -m pip install --quiet --disable-pip-version-check lm-eval==0.4.13
	test -x $(VENV)/transformers/bin/pip || $(BIN)/python -m venv $(VENV)/transformers
	$(VENV)/transformers/bin/pip install --quiet --disable-pip-version-check \
		torch==2.13.0 transformers==5.27.1 'lm-eval[hf]==0.4.13'
	TRANSFORMERS_PYTHON=$(abspath $(VENV))/transformers/bin/python HELLASWAG="$(HELLASWAG)" \
		$(VENV)/harness/bin/pytest -m harness -rsP --show-capture=stdout tests/exchange

# make bench DATA=c4-as-tfds TOKENIZER=c4_en_301_5Mexp2_spm.model [RELEASE=COMMIT]
bench: install
	@test -n "$(DATA)" -a -n "$(TOKENIZER)" || { echo "Give DATA= (C4 as TFDS) and TOKENIZER=." >&2; exit 2; }
	$(BIN)/python benchmarks/run.py --data "$(DATA)" --tokenizer "$(TOKENIZER)" --rounds $(ROUNDS)
	$(BIN)/python benchmarks/data_speed.py --data "$(DATA)" --tokenizer "$(TOKENIZER)" \
		--rounds $(ROUNDS) --stock-python .venv-stock/bin/python $(DATA_FLAGS)
	PYTHONPATH=tests $(BIN)/python benchmarks/record_speed.py --release "$(or $(RELEASE),ba09cc3)"

# make bench-bucket RELEASE=COMMIT
.PHONY: bench-bucket
bench-bucket: install
	@test -n "$(RELEASE)" || { echo "Give RELEASE=, the commit to compare with." >&2; exit 2; }
	PYTHONPATH=tests $(BIN)/python benchmarks/on_a_bucket.py --release "$(RELEASE)"

.PHONY: bench-rates
bench-rates: install
	@test -n "$(DATA)" || { echo "Give DATA=, a token store." >&2; exit 2; }
	$(BIN)/python benchmarks/rates.py --data "$(DATA)" --out runs/widths --plot docs/rates.svg

# make bench-spikes DATA=STORE
.PHONY: bench-spikes
bench-spikes: install
	PYTHONPATH=tests $(BIN)/python benchmarks/spikes.py --data "$(DATA)" --out runs/spikes

.PHONY: bench-fine-tuning
bench-fine-tuning: install
	test -x $(VENV)/transformers/bin/pip || $(BIN)/python -m venv $(VENV)/transformers
	$(VENV)/transformers/bin/pip install --quiet --disable-pip-version-check $(PEERS)
	$(BIN)/python benchmarks/fine_tuning.py --trl-python $(VENV)/transformers/bin/python

.PHONY: lint-scripts
lint-scripts: $(INSTALLED)
	scripts/install-linters $(BIN)/python $(LINTERS)
	scripts/lint

lint: install lint-scripts
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# After a change to an experiment class, a command or a layer.
generated: install
	$(BIN)/python -m tools.generate
	$(BIN)/paxml-exps golden --dir tests/golden
	$(BIN)/python -m tools.command_reference
	$(BIN)/python -m tools.program_figures

# Needs uv.
lock:
	scripts/lock
