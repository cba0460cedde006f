"""A bundle on disk: opening one, and replacing one atomically."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ValidationError

from edgeyard import storage
from edgeyard.errors import InputError
from edgeyard.manifest import FORMAT, FORMAT_VERSION, Manifest
from edgeyard.storage import folders

MANIFEST = "manifest.json"
GRAPH = "model.onnx"
STATIC_GRAPH = "static.onnx"
TOKENIZER = "tokenizer.json"
PROBE = "probe.npz"
BLOB = "model.blob"
NN_ARCHIVE = "model.tar"
CALIBRATION_CACHE = "calibration.cache"
DLA_GRAPH = "dla.onnx"
ENGINES = "engines"

Tensors = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Bundle:
    path: Path
    manifest: Manifest

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Bundle({str(self.path)!r})"

    @property
    def name(self) -> str:
        """Its folder's name, which labels results. `manifest.id` is what identifies it."""
        return storage.printable(self.path.resolve().name)

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "Bundle":
        folder = Path(path)
        fields = _manifest_fields(folder)
        if fields is None:
            problem = _why_no_bundle(folder)
            raise InputError(f"{folder} {problem}. Give a folder made by `edgeyard export`.")
        version = fields.get("format_version")
        if type(version) is not int or version < 1:
            raise InputError(
                f"{folder / MANIFEST} is damaged at format_version: {version!r} is not a version "
                "number. Export it again."
            )
        if version > FORMAT_VERSION:
            raise InputError(
                f"{folder} is in bundle format {version}, and this edgeyard reads formats up "
                f"to {FORMAT_VERSION}. Upgrade edgeyard."
            )
        try:
            return cls(folder, Manifest.model_validate(fields))
        except ValidationError as error:
            first = error.errors()[0]
            field = ".".join(str(part) for part in first["loc"])
            raise InputError(
                f"{folder / MANIFEST} is damaged at {field}: {first['msg']}. Export it again."
            ) from None

    def file(self, name: str) -> Path:
        """The path of one of the bundle's files, once it has matched its hash."""
        path = folders.current(self.path, name)
        if not path.is_file() or storage.sha256(path) != self.manifest.files.get(name):
            raise InputError(
                f"{path} is missing or differs from the file that was verified. "
                "Copy the whole bundle again, or export it again."
            )
        return path

    def probe(self, whole_model: bool = False) -> tuple[Tensors, Tensors]:
        """A generated input for the per-frame graph, and what the source model gave for it."""
        inputs = self.manifest.model_inputs if whole_model else self.manifest.inputs
        with np.load(self.file(PROBE)) as stored:
            return (
                {spec.name: stored[f"input/{spec.name}"] for spec in inputs},
                {spec.name: stored[f"output/{spec.name}"] for spec in self.manifest.outputs},
            )


def write_probe(folder: Path, inputs: Tensors, outputs: Tensors, runs: int = 1) -> None:
    """`outputs` are the mean of `runs` dithered runs."""
    arrays: dict[str, Any] = {f"input/{name}": array for name, array in inputs.items()}
    arrays |= {f"output/{name}": array for name, array in outputs.items()}
    np.savez(folder / PROBE, runs=runs, **arrays)


def seal(folder: Path, manifest: Manifest) -> Bundle:
    """Hash the files that are new in `folder`, and write the manifest that lists them."""
    files = {
        path.name: manifest.files.get(path.name) or storage.sha256(path)
        for path in sorted(folder.iterdir())
        if path.is_file() and path.name != MANIFEST
    }
    manifest = manifest.model_copy(update={"files": files})
    (folder / MANIFEST).write_text(manifest.model_dump_json(indent=1) + "\n", encoding="utf-8")
    return Bundle(folder, manifest)


@contextmanager
def staging(out: Path) -> Iterator[Path]:
    """Yield an empty folder whose files replace the bundle at `out` only if the block finishes."""
    out = out.resolve()
    _require_replaceable(out)
    with folders.staging(out, "export") as stage:
        yield stage
        _require_replaceable(out)
        folders.publish(stage, out, [*own_files(out), *_outdated_engines(out, stage)])


def own_files(folder: Path) -> list[str]:
    """The names of the files that export wrote there. Empty for a folder that is no bundle."""
    fields = _manifest_fields(folder)
    return [MANIFEST, *_hashes(folder)] if fields else []


def _hashes(folder: Path) -> dict[str, str]:
    files = (_manifest_fields(folder) or {}).get("files")
    listed = files.items() if isinstance(files, dict) else ()
    return {name: digest for name, digest in listed if name not in ("", "..") and "/" not in name}


def _outdated_engines(old: Path, new: Path) -> list[str]:
    """An engine takes minutes to build, so it stays while the graph is the same."""
    same_graph = _hashes(old).get(GRAPH) == _hashes(new).get(GRAPH)
    rebuilt = {path.name.partition(".")[0] for path in new.glob(f"{ENGINES}/*.engine")}
    return [
        f"{ENGINES}/{path.name}"
        for path in old.glob(f"{ENGINES}/*.engine")
        if not same_graph or path.name.partition(".")[0] in rebuilt
    ]


def _require_replaceable(out: Path) -> None:
    if not out.exists() or _manifest_fields(out):
        return
    # A fresh disk has lost+found, and a folder that git keeps has a hidden file.
    if not out.is_dir() or any(x.name[0] != "." and x.name != "lost+found" for x in out.iterdir()):
        raise InputError(f"{out} exists and is not a bundle, so it stays. Choose another -o.")


def _why_no_bundle(folder: Path) -> str:
    detail = ""
    try:
        json.loads((folder / MANIFEST).read_bytes())
    except ValueError as error:
        detail = f" ({error})"
    except OSError:
        if not folder.exists():
            return "does not exist"
    return f"has no readable {MANIFEST}{detail}"


def _manifest_fields(folder: Path) -> dict[str, Any] | None:
    try:
        fields = json.loads(folders.current(folder, MANIFEST).read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
    return fields if isinstance(fields, dict) and fields.get("format") == FORMAT else None
