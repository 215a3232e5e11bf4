PYTHON ?= python3
BIN := .venv/bin
PYTEST := OMP_NUM_THREADS=1 MPLBACKEND=Agg $(BIN)/python -m pytest -q -n 2 --dist loadfile
MAIN_JOB ?= tests/fitting/test_main_job.py tests/fitting/test_export.py tests/storage/test_file.py \
	tests/data tests/cli

.PHONY: demo test test-slow test-all test-clang test-newest test-lowest test-torch lint docs benchmarks

demo: .venv/.package
	$(BIN)/pyrouq demo

test: .venv/.test
	$(PYTEST) -m "not slow"

test-slow: .venv/.test
	$(PYTEST) -m slow

test-all: test test-slow

# The code generator's tests with the compiler that a Mac has.
test-clang: .venv/.test
	CXX=clang++ $(PYTEST) tests/compiler -k "not inductor"

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/.docs
	$(BIN)/mkdocs build --strict

benchmarks: .venv/.benchmarks

# The main job and the checks on Python 3.12, which is what ArviZ 1.x needs.
test-newest: .venv312/.ready
	OMP_NUM_THREADS=1 MPLBACKEND=Agg .venv312/bin/python -c "import arviz; assert arviz.__version__ >= '1'"
	OMP_NUM_THREADS=1 MPLBACKEND=Agg .venv312/bin/python -m pytest -q -n 2 -m "not slow" \
		tests/fitting/test_export.py tests/fitting/test_main_job.py tests/fitting/test_diagnosis.py \
		tests/inference/test_interruption.py tests/checks tests/answers

# The main job on the lowest version of each dependency that pyproject.toml allows.
test-lowest: .venv-lowest/.ready
	OMP_NUM_THREADS=1 MPLBACKEND=Agg .venv-lowest/bin/python -m pytest -q -n 2 -m "not slow" $(MAIN_JOB)

# The main job on the newest torch, as a plain `pip install` gets it: a download of several gigabytes.
test-torch:
	$(PYTHON) -m venv .venv-torch
	.venv-torch/bin/python -m pip install --quiet --upgrade -e . torch pytest pytest-xdist hypothesis
	OMP_NUM_THREADS=1 MPLBACKEND=Agg .venv-torch/bin/python -m pytest -q -n 2 -m "not slow" $(MAIN_JOB)

.venv-lowest/.ready: pyproject.toml
	$(PYTHON) -m venv --clear .venv-lowest
	sed -nE '/^dependencies/,/^]/s/ *"([^>]+)>=([0-9.]+).*/\1==\2/p' pyproject.toml > .venv-lowest/floors.txt
	.venv-lowest/bin/python -m pip install --quiet -c .venv-lowest/floors.txt -e . pytest pytest-xdist hypothesis
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.package: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -c constraints.txt -e .
	touch $@

.venv/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[$*]"
	touch $@

# conda-forge has a CPU build of torch, which spares a download of several gigabytes.
.venv312/.ready: pyproject.toml constraints.txt
	if command -v micromamba >/dev/null; then \
		micromamba create --quiet -y -p "$(CURDIR)/.venv312" -c conda-forge python=3.12 'pytorch=2.13.*=cpu*' pip; \
	else python3.12 -m venv .venv312; fi
	.venv312/bin/python -m pip install --quiet -c constraints.txt -e . "arviz>=1" pytest pytest-xdist scoringrules
	touch $@
