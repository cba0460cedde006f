PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo demo-train test lint format

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -e '.[dev]'
	touch $@

demo: .venv/installed
	$(BIN)/edgeyard export --config examples/demo/edgeyard.yaml -o demo
	$(BIN)/edgeyard run demo/cpu synthetic:4 -o demo/pictures
	$(BIN)/edgeyard eval demo/cpu-fp32 demo/cpu --data synthetic --json demo/scores.json
	$(BIN)/edgeyard bench demo/cpu-fp32 demo/cpu --seconds 1 --json demo/times.json
	$(BIN)/edgeyard report demo/scores.json demo/times.json -o demo/report.html
	@echo "Look at demo/pictures/overlays/synthetic_000000.jpg, and open demo/report.html."

# A few minutes on synthetic scenes, so that it needs no download and no data.
demo-train: .venv/installed
	rm -rf demo/run
	$(BIN)/edgeyard train ewasr_resnet18_imu --data synthetic:800 --size 128x160 --pretrained none \
		--epochs 1 --batch-size 8 --optimizer adamw --lr 1e-3 -o demo/run
	$(BIN)/edgeyard export demo/run/best.ckpt --target oak --size 384x512 -o demo/ewasr-oak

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
