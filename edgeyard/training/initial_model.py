"""The model that a training run starts from, and the record that its checkpoints carry."""

from collections.abc import Sequence
from pathlib import Path

from torch import nn

from edgeyard.errors import InputError, first_line
from edgeyard.models.builtins import BUILTINS
from edgeyard.models.catalog import RecordedModel, card_of, create_model, options_for
from edgeyard.models.vocabulary import tokenizer_file
from edgeyard.tasks.settings import adjusted
from edgeyard.training.options import TrainOptions

PRETRAINED = {"all": ("backbone", "text_encoder"), "image": ("backbone",), "none": ()}


def create_initial_model(name: str, given: TrainOptions) -> tuple[nn.Module, RecordedModel]:
    """Build the model to train, with its starting weights, and the record for its checkpoints."""
    if name not in BUILTINS and not name.startswith("timm/") and not Path(name).is_file():
        raise InputError(
            f"edgeyard trains its built-in models, timm/NAME and its own checkpoints, not '{name}'."
            " `edgeyard models` lists them."
        )
    options = options_for(name, given.options, given.classes, given.size)
    if name.startswith("timm/"):
        options["pretrained"] = False
    model = create_model(name, given.weights, **options)
    card = card_of(model)
    if card.origin.options.get("num_classes") == 1:
        raise InputError("Training needs a logit for each class. Leave out num_classes=1.")
    if card.origin.untrained and not given.resume and (parts := PRETRAINED[given.pretrained]):
        _load_pretrained(model, name, parts)
    assert card.task is not None
    task = adjusted(card.task, {"size": given.size}, classes=given.classes)
    tokenizer = tokenizer_file(given.tokenizer, card.tokenizer) if task.tokens else None
    return model, RecordedModel(
        model=card.origin.name,
        options=card.origin.options,
        task=task,
        tokenizer=tokenizer.read_text("utf-8") if tokenizer else None,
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
