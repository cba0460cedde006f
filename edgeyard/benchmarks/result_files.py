"""Results as JSON files that say which format they are in."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from edgeyard import storage
from edgeyard.bundle import own_files
from edgeyard.errors import InputError
from edgeyard.manifest import Record
from edgeyard.storage import PathLike

Kind = TypeVar("Kind", bound=Record)


class ResultFile(Record):
    format: str
    # Version 1 named a bundle by its graph's hash alone, and has no `bundle_id`.
    format_version: int = 2

    def save(self, path: PathLike) -> None:
        write(path, self.model_dump_json(indent=1) + "\n")


def require_writable(outputs: Iterable[Path | None], inputs: Iterable[Path | None]) -> None:
    """Before any work, and so that no result takes the place of an input or of another result."""
    taken = {Path(os.path.realpath(path)) for path in inputs if path}
    for path in filter(None, outputs):
        if storage.is_stream(path):
            continue
        real = Path(os.path.realpath(path))
        if problem := _problem_with(real, taken):
            raise InputError(f"{path} {problem}. Give another name for the file to write.")
        taken.add(real)


def _problem_with(path: Path, taken: set[Path]) -> str | None:
    if path.is_dir():
        return "is a folder"
    if path in taken:
        return "is given twice"
    if path.name in own_files(path.parent):
        return "is part of a bundle"
    data_folders = (folder for folder in taken.intersection(path.parents) if not own_files(folder))
    if path.is_file() and any(data_folders) and not _is_result(path):
        return "is part of the data"
    nearest = next(place for place in (path, *path.parents) if os.path.lexists(place))
    if nearest != path:
        nearest.mkdir(exist_ok=True)  # raises if a file stands where a folder must
    return None if os.access(nearest, os.W_OK) else "cannot be written"


def _is_result(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(100)
    return not start or b'"format": "edgeyard-' in start


def write(path: PathLike, text: str) -> None:
    storage.write_result(Path(path), storage.printable(text).encode())


def read(path: PathLike, *kinds: type[Kind], advice: str) -> Kind:
    """The file, as the one of these kinds whose `format` it names."""
    try:
        fields = json.loads(Path(path).read_bytes())
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. {advice}") from None
    except ValueError:
        raise InputError(f"{path} is not JSON. {advice}") from None
    named = fields.get("format") if isinstance(fields, dict) else None
    kind = next((kind for kind in kinds if kind.model_fields["format"].default == named), None)
    if kind is None:
        raise InputError(f"{path} is another kind of file. {advice}")
    version, known = fields.get("format_version"), kind.model_fields["format_version"].default
    if version not in range(1, known + 1):
        raise InputError(
            f"{path} is in version {version} of its format, and this edgeyard reads versions "
            f"up to {known}. Upgrade edgeyard."
        )
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"]))
        raise InputError(f"{path} is damaged at {field}: {first['msg']}. {advice}") from None
