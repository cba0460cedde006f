"""Answering an unchanged export from a cache, keyed by the contents of all that it reads."""

import importlib.metadata
import importlib.util
import itertools
import json
import logging
import os
import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import edgeyard
from edgeyard import bundle as bundles
from edgeyard import storage
from edgeyard.bundle import MANIFEST, Bundle
from edgeyard.data.data_sets import files_of
from edgeyard.errors import EdgeyardError
from edgeyard.models.builtins import BUILTINS
from edgeyard.runtimes.backend import cpu_info, usable_cores

# Reading more than this to find out that nothing changed would cost more than it saves.
MOST_BYTES, MOST_FILES = 4 * 2**30, 100_000
_FILES = ("model", "weights", "tokenizer")
_DATA = ("data", "eval_data", "radar", "horizon")
# Variables that choose a runtime's kernels or threads, and so what export measures.
_VARIABLES = ("ATEN_", "DNNL_", "LD_PRELOAD", "MLAS_", "OMP_", "ONEDNN_", "ORT_", "OV_")
# Beside a cached bundle, whose manifest vouches for every file but itself.
_MANIFEST_HASH = "manifest.sha256"


def key_of(asked: Mapping[str, Any]) -> str | None:
    """None where the result may depend on something that cannot be hashed."""
    # Python code can read any file, and what an address serves can change.
    names = [os.fspath(asked[n]) for n in ("model", "weights") if _is_path(asked[n])]
    if not _is_path(asked["model"]) or asked["example_inputs"] is not None:
        return None
    if any(":" in name and not Path(name).is_file() for name in names):
        return None
    try:
        if "tensorrt" in asked["target"] and _has_tensorrt():  # the GPU has a say
            return None
        found = storage.files_in(dict.fromkeys(_sources(asked)))
        files = dict.fromkeys(itertools.islice(found, MOST_FILES))
        if next(found, None) or sum(file.stat().st_size for file in files) > MOST_BYTES:
            return None
        contents = [(str(file), storage.sha256(file)) for file in files]
        # Unsorted, since the order of `inputs` is that of the model's arguments.
        options = json.dumps({**asked, "out": None}, default=os.fspath)
    except Exception:  # the export itself will say what is wrong
        return None
    packages = sorted(Path(str(d._path)).name for d in importlib.metadata.distributions())  # type: ignore[attr-defined]
    variables = sorted(pair for pair in os.environ.items() if pair[0].startswith(_VARIABLES))
    machine = cpu_info("model name"), cpu_info("flags", "Features"), usable_cores(), variables
    return storage.short_hash(options, contents, packages, machine)


def _has_tensorrt() -> bool:
    return bool(sys.modules.get("tensorrt") or importlib.util.find_spec("tensorrt"))


def _is_path(given: object) -> bool:
    return isinstance(given, str | os.PathLike)


def _sources(asked: Mapping[str, Any]) -> Iterator[Path]:
    yield from sorted(Path(edgeyard.__file__).parent.rglob("*.py"))
    model = os.fspath(asked["model"])
    for name in _FILES:
        if asked[name] and not (name == "model" and model in BUILTINS):
            yield Path(asked[name])
    for name in _DATA:
        yield from files_of(Path(asked[name])) if asked[name] else ()
    if model.lower().endswith(".onnx"):
        yield from _external_weights(Path(model))
    elif (
        model.startswith("timm/")
        and not asked["untrained"]
        and asked["weights"] in (None, "published")
    ):
        import huggingface_hub

        yield Path(huggingface_hub.hf_hub_download(model, "model.safetensors"))


def _external_weights(path: Path) -> list[Path]:
    import onnx
    from onnx.external_data_helper import _get_all_tensors

    tensors = _get_all_tensors(onnx.load(path, load_external_data=False))
    entries = (entry for tensor in tensors for entry in tensor.external_data)
    files = sorted({path.parent / entry.value for entry in entries if entry.key == "location"})
    if not all(file.resolve().is_relative_to(path.parent.resolve()) for file in files):
        raise ValueError("it points outside its folder")
    return files


def restore(key: str, out: Path) -> Bundle | None:
    folder = storage.cache_path("exports", storage.short_hash(key))
    try:
        kept = Bundle.open(folder)
        files = [kept.file(name) for name in kept.manifest.files]
        if (folder / _MANIFEST_HASH).read_bytes() != storage.sha256(folder / MANIFEST).encode():
            return None
    except (EdgeyardError, OSError):  # absent or damaged
        return None
    logging.getLogger("edgeyard").info("Nothing has changed, so the verified bundle is reused")
    with suppress(OSError):  # the cache may be read-only
        os.utime(folder)
    with bundles.staging(out) as stage:
        for file in (*files, folder / MANIFEST):
            shutil.copyfile(file, stage / file.name)
    return replace(kept, path=out)


def remember(key: str, bundle: Bundle) -> None:
    if folder := storage.recent_dir("exports", key):
        with suppress(OSError):  # a copy that is cut short fails its hashes
            for name in (*bundle.manifest.files, MANIFEST):
                shutil.copyfile(bundle.path / name, folder / name)
            (folder / _MANIFEST_HASH).write_text(storage.sha256(bundle.path / MANIFEST))
