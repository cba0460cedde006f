"""The options that choose a model, which `export` and `train` share. They need no PyTorch."""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator

from edgeyard.errors import InputError
from edgeyard.options import Options, Size, option


def parse_setting(text: str) -> Any:
    """The value of a model's option: JSON where the text is that, and otherwise the text."""
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        return text


def _settings(given: Any) -> Any:
    if isinstance(given, Mapping):
        return given
    pairs = [text.partition("=") for text in as_texts(given, "OPTION=VALUE")]
    if not all(name and equals for name, equals, _ in pairs):
        raise ValueError("write OPTION=VALUE")
    return unique(((name, parse_setting(text)) for name, _, text in pairs), "--set")


def as_texts(given: Any, form: str) -> list[str]:
    """The values of a repeatable option. Each must be text, like `form`."""
    texts = list(given) if isinstance(given, list | tuple) else [given]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError(f"give a mapping, or a list of {form}")
    return texts


def unique(pairs: Iterable[tuple[str, Any]], flag: str) -> dict[str, Any]:
    """The pairs as a dict. Two different values for one name are an error."""
    found: dict[str, Any] = {}
    for name, value in pairs:
        if found.setdefault(name, value) != value:
            raise InputError(f"{flag} gives '{name}' twice. Give it once.")
    return found


def is_file_of_names(text: str, folder: Path = Path()) -> bool:
    """Whether the text of `--classes` is a path, and not the names themselves."""
    return "," not in text and bool(Path(text).suffix or (folder / text).is_file())


def _class_names(given: Any) -> Any:
    if isinstance(given, os.PathLike) or (isinstance(given, str) and is_file_of_names(given)):
        try:
            names = Path(given).read_text(encoding="utf-8-sig").strip().splitlines()
        except UnicodeDecodeError:
            raise InputError(f"{given} is not UTF-8 text. Save it as that.") from None
        except OSError as error:
            raise InputError(
                f"{given} cannot be read: {error.strerror}. Check --classes."
            ) from None
    elif isinstance(given, str):
        names = given.split(",")
    elif isinstance(given, Mapping | set):
        raise ValueError("give the names as a list, in the order of the model's classes")
    else:
        return given
    if not names or not all(name.strip() for name in names):
        raise InputError(f"A class in '{given}' has no name. Name each one.")
    return [name.strip() for name in names]


def path_as_text(given: Any) -> Any:
    """A path as text, and anything else as it is."""
    return os.fspath(given) if isinstance(given, os.PathLike) else given


class ModelOptions(Options):
    """A model's weights, options, classes, input size and tokenizer."""

    weights: Annotated[str, BeforeValidator(path_as_text)] | None = option(
        "A checkpoint; 'published' for the authors'; 'own' if the callable loads them.", "FILE|URL"
    )
    options: Annotated[dict[str, Any], BeforeValidator(_settings)] = option(
        "An option of the model. Repeatable.", "OPTION=VALUE", {}, flag="--set", repeatable=True
    )
    classes: Annotated[tuple[str, ...], BeforeValidator(_class_names)] | None = option(
        "Class names: a,b,c, or a file of one a line.", "NAMES"
    )
    size: Size | None = option("The network's input size.", "HxW")
    tokenizer: Path | None = option("A tokenizer.json. Default: BERT's, from the hub.", "FILE")
