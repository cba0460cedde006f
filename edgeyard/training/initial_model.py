"""The model that a training run starts from, and the record that its checkpoints carry."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from edgeyard.errors import InputError, first_line
from edgeyard.models.builtins import BUILTINS
from edgeyard.models.catalog import RecordedModel, card_of, create_model, options_for
from edgeyard.models.vocabulary import tokenizer_file
from edgeyard.tasks.settings import adjusted

PRETRAINED = {"all": ("backbone", "text_encoder"), "image": ("backbone",), "none": ()}


def create_initial_model(
    name: str,
    weights: str | None,
    pretrained: str,
    options: Mapping[str, Any],
    size: Sequence[int] | None,
    classes: Sequence[str] | None,
    tokenizer: Path | None,
) -> tuple[nn.Module, RecordedModel]:
    """Build the model to train, with its starting weights, and the record for its checkpoints."""
    if pretrained not in PRETRAINED:
        raise InputError(f"--pretrained is all, image or none, not '{pretrained}'.")
    if name not in BUILTINS and not name.startswith("timm/") and not Path(name).is_file():
        raise InputError(
            f"edgeyard trains its built-in models, timm/NAME and its own checkpoints, not '{name}'."
            " `edgeyard models` lists them."
        )
    options = options_for(name, options, classes, size)
    if name.startswith("timm/"):
        options["pretrained"] = False
    model = create_model(name, weights, **options)
    card = card_of(model)
    if card.origin.options.get("num_classes") == 1:
        raise InputError("Training needs a logit for each class. Leave out num_classes=1.")
    if card.origin.untrained and PRETRAINED[pretrained]:
        _load_pretrained(model, name, PRETRAINED[pretrained])
    assert card.task is not None
    task = adjusted(card.task, {"size": size}, classes=classes)
    words = tokenizer_file(tokenizer, card.tokenizer).read_text("utf-8") if task.tokens else None
    return model, RecordedModel(
        model=card.origin.name, options=card.origin.options, task=task, tokenizer=words
    )


def _load_pretrained(model: nn.Module, name: str, parts: Sequence[str]) -> None:
    if name.startswith("timm/"):  # all but the head, if that is for other classes
        own, published = model.state_dict(), create_model(name).state_dict()
        fitting = {
            key: x for key, x in published.items() if key in own and own[key].shape == x.shape
        }
        model.load_state_dict(own | fitting)
        return
    for part in parts:
        try:
            if hasattr(model, part):
                getattr(model, part).load_pretrained()
        except Exception as error:  # the hubs' clients have errors of their own
            instead = "none" if part == "backbone" else "image"
            raise InputError(
                f"Could not fetch pretrained weights for the {part.replace('_', ' ')}: "
                f"{first_line(error)} Check the connection, or start from random weights: "
                f"--pretrained {instead}"
            ) from error
