PYTHON ?= python3

.PHONY: demo test

demo: .venv/installed
	.venv/bin/trickbag train demo

test: .venv/installed-dev
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	OMP_NUM_THREADS=1 .venv/bin/pytest -q -n auto --maxprocesses 4 --dist loadfile

.venv/installed-dev: EXTRAS = [dev]
.venv/installed .venv/installed-dev: pyproject.toml
	@echo "Installing into .venv. The first time takes minutes: with CUDA, PyTorch is about 6 GB."
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --editable ".$(EXTRAS)"
	touch .venv/installed $@
