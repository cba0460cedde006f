"""What a manifest says of the weights of a model from `create_model`."""

import copy

import pytest
import torch
from torch import nn

import edgeyard
from edgeyard.models.catalog import card_of

NAME = "timm/test_resnet"


def create(weights=None, **options):
    return edgeyard.create_model(NAME, weights, pretrained=False, **options)


@pytest.fixture
def loaded(tmp_path):
    torch.save(create().state_dict(), tmp_path / "best.pth")
    return create(tmp_path / "best.pth")


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m.fc.weight.data[-1, -1].add_(1e-3),
        lambda m: m.bn1.running_mean.add_(1),
        lambda m: m.load_state_dict(create().state_dict()),
        lambda m: m.half(),
    ],
)
def test_changed_weights_lose_the_checkpoints_hash(loaded, change):
    assert card_of(loaded).origin.weights_sha256
    change(loaded)
    origin = card_of(loaded).origin
    assert (origin.weights, origin.weights_sha256, origin.untrained) == ("in memory", None, False)


def test_the_same_values_keep_the_checkpoints_hash(loaded):
    origin = card_of(loaded).origin
    loaded.load_state_dict(copy.deepcopy(loaded.state_dict()))
    same = copy.deepcopy(loaded).double().to(memory_format=torch.channels_last)
    assert card_of(same).origin == origin and origin.weights == "best.pth"


@pytest.mark.parametrize(
    "convert",
    [
        lambda m: m.half(),
        lambda m: m.half().float(),
        lambda m: copy.deepcopy(m.to(torch.bfloat16)),
        lambda m: (m.train()(torch.ones(2, 3, 32, 32)), m)[1],
        lambda m: nn.Sequential(m.half(), nn.Softmax(1)),
        nn.DataParallel,
    ],
)
def test_an_untrained_model_stays_untrained(tmp_path, convert):
    with pytest.raises(edgeyard.InputError, match="has no weights"):
        edgeyard.export(convert(create()), torch.ones(1, 3, 32, 32), out=tmp_path / "b")


def test_loading_or_training_removes_the_untrained_mark(loaded):
    model, tuned = create(), create()
    model.load_state_dict(loaded.state_dict())
    tuned(torch.ones(1, 3, 32, 32)).sum().backward()
    torch.optim.Adam(tuned.fc.parameters(), lr=1e-5).step()
    assert not card_of(model).origin.untrained and not card_of(tuned).origin.untrained


def test_a_replaced_head_gives_the_classes(loaded, tmp_path):
    loaded.fc = nn.Linear(loaded.fc.in_features, 1)
    settings = {"size": (32, 32), "classes": ["sea", "boat"]}
    manifest = edgeyard.export(loaded.half(), out=tmp_path / "b", **settings).manifest
    assert (manifest.task.classes, manifest.model.weights_sha256) == (("sea", "boat"), None)
