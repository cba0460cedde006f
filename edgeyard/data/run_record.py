"""`run.json`, which lists the files in a folder that `edgeyard run` wrote."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from edgeyard import storage
from edgeyard.data import images
from edgeyard.errors import InputError
from edgeyard.storage import folders, versioned

RECORD = "run.json"
_FORMAT, _VERSION = "edgeyard-run", 2


def write_record(folder: Path, fields: Mapping[str, Any], kept: Mapping[str, str]) -> None:
    """Write the record, with the SHA-256 of every file in the folder, and of those `kept`."""
    files = {name: storage.sha256(folder / name) for name in folders.file_names(folder)}
    record = {"format": _FORMAT, "format_version": _VERSION, **fields, "files": {**kept, **files}}
    (folder / RECORD).write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")


def read_record(folder: Path) -> dict[str, Any] | None:
    """The folder's record of a run, or None. A record of version 1 has no `files`."""
    return versioned.find_fields(folders.current(folder, RECORD), _FORMAT)


def unchanged_files(folder: Path, under: str = "") -> set[str]:
    """The files that the recorded run wrote and nobody has changed since, by relative path."""
    listed = (read_record(folder) or {}).get("files")
    return {
        name
        for name, digest in (listed.items() if isinstance(listed, dict) else ())
        if name.startswith(under)
        and (path := folders.current(folder, name)).is_file()
        and not path.is_symlink()
        and storage.sha256(path) == digest
    }


def is_from_a_run(masks: Path) -> bool:
    """Whether a folder of masks holds a run's predictions, and so no labels."""
    masks = masks.absolute()
    record = read_record(masks.parent) if masks.name == "masks" else None
    if record is None:
        return False
    found = {f"masks/{path.name}" for path in images.files_by_name(masks, images.SUFFIXES).values()}
    if "files" in record:
        predicted = unchanged_files(masks.parent, "masks/")
        problem = (
            "holds both predictions and other masks" if predicted and found - predicted else ""
        )
    else:  # version 1 lists no files, but always drew overlays beside its masks
        predicted = set()
        drawn = any((masks.parent / name).exists() for name in ("overlays", "overlay.mp4"))
        problem = "may hold predictions" if found and drawn else ""
    if problem:
        raise InputError(
            f"{masks} {problem}, by the {RECORD} beside it. If all of them are labels, delete "
            f"{RECORD}. If not, move the predictions away."
        )
    return bool(predicted)
