"""What release 0.1.0 wrote must open in every later one. Never regenerate these files."""

import inspect
import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import edgeyard
from edgeyard.data.options import DataOptions
from edgeyard.models.catalog import card_of
from edgeyard.runtimes.registry import run_options
from edgeyard.training.options import TrainOptions

STORED = Path(__file__).parent / "stored"


def test_a_bundle():
    with edgeyard.load(STORED / "bundle-1") as runner:
        assert runner.manifest.verification.accuracy.frames == 100
        probe, expected = runner.bundle.probe()
        assert np.allclose(runner.backend.infer(probe)["logits"], expected["logits"], atol=0.1)
        assert (
            runner(image=np.full((5, 7, 3), (0, 255, 0), np.uint8))["mask"].tolist()
            == [[1] * 7] * 5
        )


def test_results(tmp_path):
    files = [STORED / f"{kind}-1.json" for kind in ("bench", "eval", "profile", "check")]
    page = edgeyard.report(*files, out=tmp_path / "report.html").read_text()
    bench, scores = (json.loads(file.read_text())["results"][0] for file in files[:2])
    assert bench["bundle"] in page and f"{scores['scores']['mIoU']:.2%}" in page


def test_a_checkpoints_record(tmp_path):
    record = json.loads((STORED / "checkpoint-1.json").read_text())
    weights = edgeyard.create_model(record["model"], **record["options"]).state_dict()
    state = {f"model.{name}": tensor for name, tensor in weights.items()}
    torch.save({"edgeyard": record, "state_dict": state}, tmp_path / "best.ckpt")
    card = card_of(edgeyard.create_model(tmp_path / "best.ckpt"))
    assert card.task.frame.size == (64, 64) and card.task.classes == ("obstacle", "water", "sky")


NAMES = json.loads((STORED / "names-1.json").read_text())


@pytest.mark.parametrize("command", NAMES["commands"])
def test_each_released_option_is_still_offered(cli, command):
    offered = re.findall(r"(?<![\w-])--?[a-z][\w-]*", cli(command, "--help").out)
    assert {"--help", *NAMES["commands"][command].split()} <= set(offered)


@pytest.mark.parametrize("name", NAMES["calls"])
def test_each_released_keyword_is_still_taken(name):
    function, keywords = getattr(edgeyard, name), set(NAMES["calls"][name].split())
    parameters = inspect.signature(function).parameters if keywords else {}
    taken = set(parameters)
    if any(each.kind == each.VAR_KEYWORD for each in parameters.values()):
        models = {"train": [TrainOptions], "evaluate": [DataOptions]}.get(name, run_options())
        taken |= {field for model in models for field in model.model_fields}
    assert callable(function) and keywords <= taken
