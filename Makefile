# `make demo` and `make test` each set up their own virtual environment, with the CuPy that fits the driver.
PYTHON ?= python3
PYTEST_ARGS ?= -n auto --maxprocesses 12

.PHONY: demo test sanitize lint clean

demo: .venv-demo/ready
	.venv-demo/bin/python -m cupyattn

test: .venv-test/ready
	.venv-test/bin/python -m pytest $(PYTEST_ARGS)

# Needs a GPU, and the CUDA toolkit's compute-sanitizer.
sanitize: .venv-demo/ready
	.venv-demo/bin/python -m tools.sanitize

lint: .venv-test/ready
	.venv-test/bin/python -m pip install --quiet -e '.[dev]'
	.venv-test/bin/ruff check --exclude '.venv*'
	.venv-test/bin/ruff format --check --exclude '.venv*'
	.venv-test/bin/mypy
	.venv-test/bin/lint-imports
	find kernels_cu benchmarks -name '*.cu' -o -name '*.cuh' | xargs .venv-test/bin/clang-format --dry-run --Werror

clean:
	rm -rf .venv-demo .venv-test build dist *.egg-info

.venv-%/ready: setup.cfg tools/requirements.py
	$(PYTHON) -m venv .venv-$*
	set -f; wanted=$$($(PYTHON) tools/requirements.py $*) && .venv-$*/bin/python -m pip install $$wanted
	touch $@
