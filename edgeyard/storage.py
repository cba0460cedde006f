"""Writing files and folders so that a crash leaves the old ones whole, and the user's cache."""

import ctypes
import hashlib
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs

PathLike = str | os.PathLike[str]
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
RECENT_KEPT = 8


def sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def short_hash(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]


def cache_dir(*parts: str) -> Path:
    root = os.environ.get("EDGEYARD_CACHE") or platformdirs.user_cache_dir("edgeyard")
    folder = Path(root, *parts)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def recent_dir(kind: str, *key: object) -> Path | None:
    """A cache folder for one compiled model or one bundle, or None if none can be written.

    Each holds a copy of the weights, so only the most recently used are kept.
    """
    try:
        folder = cache_dir(kind, short_hash(*key))
        os.utime(folder)
        by_age = sorted(folder.parent.iterdir(), key=lambda entry: entry.stat().st_mtime)
    except OSError:
        return None
    for stale in by_age[:-RECENT_KEPT]:
        shutil.rmtree(stale, ignore_errors=True)
    return folder


def flush(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch name whose file becomes `path` only if the block finishes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{uuid.uuid4().hex}{path.suffix}")
    try:
        yield scratch
        flush(scratch)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def swap_folders(first: Path, second: Path) -> None:
    """Exchange two folders, in one step where the system can."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    arguments = (_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE)
    if renameat2 and renameat2(*arguments) == 0:
        return
    aside = second.with_name(f"{second.name}.previous-{uuid.uuid4().hex[:8]}")
    second.rename(aside)
    first.rename(second)
    aside.rename(first)
