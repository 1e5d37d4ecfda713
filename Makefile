# `make demo` and `make test` each set up their own virtual environment, with the CuPy that fits the driver.
PYTHON ?= python3
PYTEST_ARGS ?= -n auto --maxprocesses 12

# pip would compile every module, which takes a minute. Python compiles those that are used, and must keep them.
export PIP_COMPILE = false
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test sanitize lint docs oldest oldest-nvrtc oldest-torch clean

demo: .venv-demo/ready
	.venv-demo/bin/python -m cupyattn

test: .venv-test/ready
	.venv-test/bin/python -m pytest $(PYTEST_ARGS)

# Needs a GPU, and the CUDA toolkit's compute-sanitizer.
sanitize: .venv-demo/ready
	.venv-demo/bin/python -m tools.sanitize

lint: .venv-test/tools
	.venv-test/bin/ruff check --exclude '.venv*'
	.venv-test/bin/ruff format --check --exclude '.venv*'
	.venv-test/bin/mypy
	.venv-test/bin/lint-imports
	find kernels_cu benchmarks -name '*.cu' -o -name '*.cuh' | xargs .venv-test/bin/clang-format --dry-run --Werror

docs: .venv-test/tools
	.venv-test/bin/mkdocs build --strict

oldest oldest-nvrtc oldest-torch:
	.ci/$@

oldest-nvrtc: .venv-test/tools

.venv-test/tools: .venv-test/ready
	.venv-test/bin/python -m pip install --quiet -e '.[dev,docs]'
	touch $@

clean:
	rm -rf .venv-demo .venv-test build dist *.egg-info

.venv-%/ready: setup.cfg tools/requirements.py
	$(PYTHON) -m venv .venv-$*
	set -f; wanted=$$($(PYTHON) tools/requirements.py $*) && .venv-$*/bin/python -m pip install $$wanted
	touch $@
