"""Results as JSON files that say which format they are in."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from edgeyard import storage
from edgeyard.errors import InputError
from edgeyard.manifest import Record
from edgeyard.storage import PathLike

Kind = TypeVar("Kind", bound=Record)


class Document(Record):
    format: str
    format_version: int = 1

    def save(self, path: PathLike) -> None:
        write(path, self.model_dump_json(indent=1) + "\n")


def require_writable(outputs: Iterable[Path | None], inputs: Iterable[Path | None]) -> None:
    """Before any work, and so that no result takes the place of an input or of another result."""
    taken = {path.resolve() for path in inputs if path}
    for path in filter(None, outputs):
        if path.is_dir() or path.resolve() in taken:
            problem = "a folder" if path.is_dir() else "given twice"
            raise InputError(f"{path} is {problem}. Give another name for the file to write.")
        taken.add(path.resolve())


def write(path: PathLike, text: str) -> None:
    with storage.replacing(Path(path)) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="")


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
    if version != known:
        raise InputError(
            f"{path} is in version {version} of its format, and this edgeyard reads version "
            f"{known}. Upgrade edgeyard."
        )
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"]))
        raise InputError(f"{path} is damaged at {field}: {first['msg']}. {advice}") from None
