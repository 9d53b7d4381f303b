PYTHON ?= python3
BIN := .venv/bin

.PHONY: train test lint docs bench bench-quality bench-lm bench-rows bench-scale bench-streams \
	bench-global bench-overhead bench-image-setup test-floors gpu-check

train: .venv/installed
	$(BIN)/python train.py datamodule=seq2seq

test: .venv/installed-dev
	$(BIN)/pytest -n 2 --dist worksteal

# The same tests, on the lowest version of each library that pyproject.toml allows.
test-floors: | $(BIN)/python
	$(BIN)/pip install uv
	$(BIN)/uv venv --clear --python $(BIN)/python .venv-floors
	grep -oE '"[A-Za-z][A-Za-z0-9_-]*>=[0-9.]+' pyproject.toml | tr -d '"' | sed 's/>=/==/' \
		> .venv-floors/floors.txt
	$(BIN)/uv pip install --compile-bytecode --python .venv-floors -c .venv-floors/floors.txt -e '.[dev]'
	.venv-floors/bin/pytest -n 2 --dist worksteal

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed-dev
	PATH="$(abspath $(BIN)):$$PATH" mkdocs build  # ruff, on the path, formats the signatures

bench: .venv/installed-dev
	$(BIN)/python -m benchmarks.speed

bench-quality: .venv/installed-dev
	$(BIN)/python -m benchmarks.time_to_quality

bench-lm: .venv/installed-dev
	$(BIN)/python -m benchmarks.lm_speed

bench-global: .venv/installed-dev
	$(BIN)/python -m benchmarks.global_batches

bench-overhead: .venv/installed-dev
	$(BIN)/python -m benchmarks.overhead

bench-rows: .venv/installed-dev
	$(BIN)/python -m benchmarks.rows

bench-scale: .venv/installed-dev
	$(BIN)/python -m benchmarks.scale

bench-streams: .venv/installed-dev
	$(BIN)/python -m benchmarks.streams

bench-image-setup: .venv/installed-dev
	$(BIN)/python -m benchmarks.image_setup

gpu-check: .venv/installed-dev
	$(BIN)/python -m benchmarks.gpu_check

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -e .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -e '.[dev]'
	touch $@ .venv/installed
