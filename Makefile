PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint format

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -e '.[dev]'
	touch $@

# Random weights by default, so that it needs no download. Try WEIGHTS='--weights published'.
WEIGHTS ?= --untrained
demo: .venv/installed
	$(BIN)/edgeyard export ewasr_resnet18_imu $(WEIGHTS) --target openvino -o demo/ewasr-cpu
	$(BIN)/edgeyard export ewasr_resnet18_imu $(WEIGHTS) --target oak -o demo/ewasr-oak
	$(BIN)/edgeyard bench demo/ewasr-cpu

test: lint
	$(BIN)/pytest -q -n 3

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

format: .venv/installed
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
