"""`run.json`, which proves which files in a folder `edgeyard run` wrote."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from edgeyard import storage
from edgeyard.storage import folders

RECORD = "run.json"
_FORMAT, _VERSION = "edgeyard-run", 2


def write_record(folder: Path, fields: Mapping[str, Any], kept: Mapping[str, str]) -> None:
    """Write the record, with the SHA-256 of every file in the folder, and of those `kept`."""
    files = {name: storage.sha256(folder / name) for name in folders.file_names(folder)}
    record = {"format": _FORMAT, "format_version": _VERSION, **fields, "files": {**kept, **files}}
    (folder / RECORD).write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")


def read_record(folder: Path) -> dict[str, Any] | None:
    """None if the folder has no record of a run. One of version 1 has no `files`."""
    try:
        record = json.loads(folders.current(folder, RECORD).read_bytes())
    except (OSError, ValueError):
        return None
    return record if isinstance(record, dict) and record.get("format") == _FORMAT else None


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
