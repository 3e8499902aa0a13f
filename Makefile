# Each target sets up all that it needs in $(VENV), given Python 3.11 or later.
PYTHON ?= $(shell for python in python3 python3.11 python3.12 python3.13 python3.14; do \
	$$python -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null \
	&& echo $$python && break; done)
VENV ?= .venv
BIN := $(VENV)/bin

PYTEST := $(BIN)/python -m pytest -n 2 --dist loadfile --no-loadscope-reorder
# The markers of the tests that `make test` leaves out; see docs/contributing.md.
HEAVY := real or services or slow

# The floors are tested on the oldest Python that pyproject.toml allows, for which they have wheels.
OLDEST_PYTHON ?= python3.11
FLOORS := $(VENV)/floors
FLOOR_TESTS ?= @.ci/floor-tests

# Without cached bytecode, each of the tests' many processes would compile all that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo dev test test-heavy test-all test-floors lint benchmarks

demo: $(VENV)/has-base
	$(BIN)/toolkit detect
	$(BIN)/toolkit bench resnet50

dev: $(VENV)/has-test+lint

test: dev
	$(PYTEST) -m "not ($(HEAVY))" $(PYTEST_ARGS)

test-heavy: dev
	$(PYTEST) -m "$(HEAVY)" $(PYTEST_ARGS)

test-all: dev
	$(PYTEST) $(PYTEST_ARGS)

# Old packages warn of what their newer dependencies deprecate, which is no fault of toolkit's.
test-floors:
	$(MAKE) PYTHON=$(OLDEST_PYTHON) VENV=$(FLOORS) $(FLOORS)/has-serve+sklearn+floors
	$(FLOORS)/bin/python -m pytest -n 2 --dist loadfile -W ignore -m "not ($(HEAVY))" \
		$(FLOOR_TESTS) $(PYTEST_ARGS)

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmarks: dev $(VENV)/has-benchmarks
	@test -d "$(DATA)" || { echo "Set DATA to a folder that holds the data sets; see docs/benchmarks.md."; exit 2; }
	@failed=0; for name in speed startup accuracy memory audio_memory loading container; do \
		$(BIN)/python benchmarks/$$name.py "$(DATA)" || failed=1; done; \
		for name in tuned search generation engine_overhead embedding_server pipelines published; do \
		$(BIN)/python benchmarks/$$name.py "$(DATA)" $(VENV)/benchmarks || failed=1; done; \
		$(BIN)/python benchmarks/vision.py "$(DATA)/.." $(VENV)/benchmarks || failed=1; \
		$(BIN)/python benchmarks/serving.py $(VENV)/benchmarks || failed=1; \
		for name in apply fleet_image backends estimators eval_memory soak gate loadgen; do \
		$(BIN)/python benchmarks/$$name.py || failed=1; done; \
		exit $$failed

$(VENV)/has-%: pyproject.toml $(wildcard toolkit/protocol/*.proto)
	@test -n "$(PYTHON)" || { echo "Python 3.11 or later is needed: make PYTHON=PATH."; exit 2; }
	$(PYTHON) scripts/make_venv.py $(VENV) $(filter-out base,$(subst +, ,$*))
	@touch $@
