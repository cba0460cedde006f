PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint format

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -e '.[dev]'
	touch $@

# A few minutes on synthetic scenes, so that it needs no download and no data.
demo/run/best.ckpt: | .venv/installed
	$(BIN)/edgeyard train ewasr_resnet18_imu --data synthetic:800 --size 128x160 --pretrained none \
		--epochs 1 --batch-size 8 --optimizer adamw --lr 1e-3 -o demo/run

demo: demo/run/best.ckpt .venv/installed
	$(BIN)/edgeyard export $< --target oak --size 384x512 -o demo/ewasr-oak
	$(BIN)/edgeyard export $< --target openvino --precision auto --data synthetic -o demo/ewasr-cpu
	$(BIN)/edgeyard eval $< demo/ewasr-cpu --data synthetic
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
