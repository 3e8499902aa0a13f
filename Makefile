# Each target sets up all that it needs in $(VENV), given Python 3.11 or later.
PYTHON ?= $(shell for python in python3 python3.11 python3.12 python3.13 python3.14; do \
	$$python -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null \
	&& echo $$python && break; done)
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint benchmarks

demo: $(VENV)/has-base
	$(BIN)/toolkit detect
	$(BIN)/toolkit bench resnet50

test: $(VENV)/has-test
	$(BIN)/python -m pytest -n 2 --dist loadfile $(PYTEST_ARGS)

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmarks: $(VENV)/has-test $(VENV)/has-benchmarks
	@test -d "$(DATA)" || { echo "Set DATA to a folder that holds the data sets; see docs/benchmarks.md."; exit 2; }
	@missed=0; for name in speed startup accuracy memory loading container; do \
		$(BIN)/python benchmarks/$$name.py "$(DATA)" || missed=1; done; \
		for name in tuned pipelines published; do \
		$(BIN)/python benchmarks/$$name.py "$(DATA)" $(VENV)/benchmarks || missed=1; done; \
		$(BIN)/python benchmarks/serving.py $(VENV)/benchmarks || missed=1; \
		for name in backends estimators soak gate loadgen; do \
		$(BIN)/python benchmarks/$$name.py || missed=1; done; \
		exit $$missed

$(VENV)/has-%: pyproject.toml
	@test -n "$(PYTHON)" || { echo "Python 3.11 or later is needed: make PYTHON=PATH."; exit 2; }
	$(PYTHON) scripts/make_venv.py $(VENV) $(filter-out base,$*)
	@touch $@
