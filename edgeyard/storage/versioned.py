"""Reading JSON that names its `format` and `format_version`: manifests, results and records."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from edgeyard.errors import InputError

Model = TypeVar("Model", bound=BaseModel)


def read_fields(path: Path, *formats: str) -> dict[str, Any]:
    """The fields of a file in one of these formats. A `ValueError` says what else the file is."""
    try:
        fields = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        raise ValueError("does not exist") from None
    except IsADirectoryError:
        raise ValueError("is a folder") from None
    except ValueError as error:
        raise ValueError(f"is not JSON ({error})") from None
    if not isinstance(fields, dict) or fields.get("format") not in formats:
        raise ValueError("is another kind of file")
    return fields


def find_fields(path: Path, format: str) -> dict[str, Any] | None:
    """The file's fields, whatever its version. None if there is no file of that format."""
    try:
        return read_fields(path, format)
    except ValueError:
        return None


def validate(fields: Mapping[str, Any], model: type[Model], source: object, advice: str) -> Model:
    """The fields as a `model`, whose default `format_version` is the newest that it reads.

    An error names `source`. If the fields are damaged, it ends with `advice`.
    """
    version, newest = fields.get("format_version"), model.model_fields["format_version"].default
    if type(version) is not int or version < 1:
        damage = f"format_version: {version!r} is not a version number"
    elif version > newest:
        raise InputError(
            f"{source} is in version {version} of its format, and this edgeyard reads versions "
            f"up to {newest}. Upgrade edgeyard."
        )
    else:
        try:
            return model.model_validate(fields)
        except ValidationError as error:
            first = error.errors()[0]
            damage = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
    raise InputError(f"{source} is damaged at {damage}. {advice}")
