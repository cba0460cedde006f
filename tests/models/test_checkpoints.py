import argparse
import collections
import dataclasses
import functools
import http.server
import os
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import edgeyard
from edgeyard.models import builtins
from edgeyard.models.catalog import card_of
from tests.servers import serving
from tests.support import RepBlock, with_recipe_weights

NET = "tests.models.test_checkpoints:net"


def net(folded=False):
    block = nn.Conv2d(4, 4, 3) if folded else RepBlock()
    return nn.Sequential(collections.OrderedDict(submodule=block, model=nn.Conv2d(4, 2, 1)))


STATE = with_recipe_weights(net()).state_dict()
OTHER = {name: tensor + 1 for name, tensor in STATE.items()}


def prefixed(prefix, state=STATE):
    return {prefix + name: tensor for name, tensor in state.items()}


@pytest.fixture
def load(tmp_path):
    def save_and_load(contents, **options):
        torch.save(contents, tmp_path / "weights.pth")
        return edgeyard.create_model(NET, tmp_path / "weights.pth", **options)

    return save_and_load


def holds(model, state=STATE):
    return all(torch.equal(tensor, state[name]) for name, tensor in model.state_dict().items())


@pytest.mark.parametrize(
    "prefix", ["", "module.", "model.", "_orig_mod.", "model._orig_mod.module.", "net.backbone."]
)
@pytest.mark.parametrize("key", [None, "state_dict", "model_state_dict"])
def test_prefixes_and_wrappers(load, prefix, key):
    model = load({key: prefixed(prefix), "epoch": 3} if key else prefixed(prefix))
    assert holds(model)
    assert not card_of(model).origin.ema


def test_a_compiled_child_and_missing_batch_counts(load):
    kept = {name: tensor for name, tensor in STATE.items() if "num_batches" not in name}
    assert holds(
        load({name.replace("submodule.", "submodule._orig_mod."): x for name, x in kept.items()})
    )


class AttributeDict(dict):
    pass


@dataclasses.dataclass
class Settings:
    rate: float


def test_lightning_checkpoint(load):
    hyper_parameters = AttributeDict(
        args=argparse.Namespace(lr=np.float64(0.1)), root=Path("data"), more=Settings(1)
    )
    checkpoint = {
        "model": STATE,
        "state_dict": prefixed("model.") | {"loss.weight": torch.ones(3)},
        "hyper_parameters": hyper_parameters,
        "best": np.float32(0.5),
        "history": [np.arange(3), collections.defaultdict(list, a=[1]), collections.deque([1])],
        "optimizer_states": [{"state": {0: {"step": torch.tensor(1.0)}}}],
    }
    assert holds(load(checkpoint))


def test_file_from_before_zip_archives(tmp_path):
    contents = {"state_dict": STATE, "args": argparse.Namespace(lr=np.float64(0.1))}
    torch.save(contents, tmp_path / "old.pth", _use_new_zipfile_serialization=False)
    assert holds(edgeyard.create_model(NET, tmp_path / "old.pth"))


def test_safetensors_under_any_name(tmp_path):
    safetensors.torch.save_file(prefixed("module."), tmp_path / "weights.bin")
    assert holds(edgeyard.create_model(NET, tmp_path / "weights.bin"))


class Trap:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


def test_code_in_the_file_never_runs(load, tmp_path):
    marker = tmp_path / "ran"
    assert holds(load({"state_dict": STATE, "trap": Trap(exec, (f"open({str(marker)!r}, 'w')",))}))
    with pytest.raises(edgeyard.InputError, match="code to run"):
        load({"state_dict": STATE, "trap": Trap(os.mkdir, (str(marker),))})
    assert not marker.exists()


@pytest.mark.parametrize(
    "checkpoint",
    [
        {"state_dict": OTHER, "state_dict_ema": STATE},
        {"model": OTHER, "model_ema": prefixed("module.") | {"n_averaged": torch.tensor(9)}},
        {"model": OTHER, "ema": {"module": STATE, "updates": 9}},
        {"state_dict": OTHER | prefixed("ema_model.")},
        {"state_dict": prefixed("model."), "current_model_state": prefixed("model.", OTHER)},
    ],
)
def test_ema_weights_are_preferred_and_reported(load, checkpoint):
    model, raw = load(checkpoint), load(checkpoint, ema=False)
    assert (holds(model), card_of(model).origin.ema) == (True, True)
    assert (holds(raw, OTHER), card_of(raw).origin.ema) == (True, False)


def test_two_different_models_need_a_choice(load):
    checkpoint = {"teacher": OTHER, "student": STATE}
    with pytest.raises(edgeyard.InputError, match="teacher, student"):
        load(checkpoint)
    assert holds(load(checkpoint, weights_key="student"))


def test_folded_and_training_checkpoints_are_not_mixed_up(load):
    with pytest.raises(edgeyard.InputError, match="saved after folding"):
        load(net(folded=True).state_dict())
    with pytest.raises(edgeyard.InputError, match="built already folded"):
        load(STATE, folded=True)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({name: x for name, x in STATE.items() if name != "model.bias"}, "Missing: model.bias"),
        (STATE | {"head.weight": torch.ones(1)}, "Not in the model: head.weight"),
        (STATE | {"model.bias": torch.ones(3)}, r"\[3\] in the checkpoint and \[2\]"),
        (STATE | {"model.bias": torch.full([2], torch.nan)}, "NaN"),
        (net(), "no state dict"),
    ],
)
def test_loading_is_strict(load, contents, message):
    with pytest.raises(edgeyard.InputError, match=message):
        load(contents)


@pytest.mark.parametrize("kept", [0, 0.5, 0.99])
def test_truncated_files(tmp_path, kept):
    torch.save(STATE, path := tmp_path / "weights.pth")
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
    with pytest.raises(edgeyard.InputError, match="cannot be read"):
        edgeyard.create_model(NET, path)


def test_an_address_is_fetched_anew_each_time(tmp_path):
    with serving(
        functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    ) as url:
        for state in (STATE, OTHER):
            torch.save(state, tmp_path / "best.pth")
            model = edgeyard.create_model(NET, f"{url}/best.pth?token=secret")
            assert holds(model, state)
        assert card_of(model).origin.weights == "best.pth"
        with pytest.raises(edgeyard.InputError, match="404"):
            edgeyard.create_model(NET, f"{url}/missing.pth")


def test_published_weights_are_fetched_once(tmp_path, monkeypatch):
    monkeypatch.setenv("EDGEYARD_CACHE", str(tmp_path / "cache"))
    torch.save(STATE, tmp_path / "published.pth")
    with serving(
        functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    ) as url:
        entry = dataclasses.replace(
            builtins.BUILTINS["ewasr_resnet18"],
            network=NET,
            fixed={},
            published=f"{url}/published.pth",
        )
        monkeypatch.setitem(builtins.BUILTINS, "tiny", entry)
        edgeyard.create_model("tiny", "published")
        (tmp_path / "published.pth").unlink()
        assert holds(edgeyard.create_model("tiny", "published"))


def test_a_checkpoint_that_records_its_model(small_ewasr, tmp_path):
    record = {
        "format_version": 1,
        "model": "ewasr_resnet18_imu",
        "options": card_of(small_ewasr).origin.options,
    }
    torch.save(
        {"edgeyard": record, "state_dict": prefixed("model.", small_ewasr.state_dict())},
        path := tmp_path / "last.ckpt",
    )
    assert holds(edgeyard.create_model(path), small_ewasr.state_dict())

    torch.save({"edgeyard": record | {"model": NET}, "state_dict": STATE}, path)
    with pytest.raises(edgeyard.InputError, match="not built in"):
        edgeyard.create_model(path)
