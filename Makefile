PYTHON ?= python3.15
PEER_PYTHON ?= python3.14
BIN := .venv/bin

.PHONY: demo test lint bench

demo: .venv/has-base
	$(BIN)/leastwise fit examples/houses.csv "price ~ area + bedrooms + age + quality + central_air" --cv 10 --explain

test: .venv/has-test
	$(BIN)/pytest --numprocesses auto --dist loadfile

lint: .venv/has-ci
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# QUICK=1 takes a tenth of the rows, and NIST=folder adds the accuracy benchmark; see docs/performance.md.
BENCHMARKS := memory files lags losses groups $(if $(QUICK),,panel auto spark)
bench: export PYFIXEST_PYTHON := .venv-peers/bin/python
bench: .venv/has-bench $(if $(QUICK),,.venv-peers/has-pyfixest)
	set -e; for each in $(BENCHMARKS); do $(BIN)/python benchmarks/$$each.py; done
	$(if $(NIST),$(BIN)/python benchmarks/accuracy.py $(NIST))

# pyfixest has no build for Python 3.15.
.venv-peers/has-pyfixest:
	$(PEER_PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet pyfixest pyarrow
	touch $@

.venv/has-%: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.$(if $(filter base,$*),,[$*])'
	touch $@
