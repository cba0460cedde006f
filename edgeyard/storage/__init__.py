"""Writing files so that a crash leaves the old ones whole, and the user's cache."""

import atexit
import errno
import hashlib
import os
import shutil
import sys
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import platformdirs

PathLike = str | os.PathLike[str]
RECENT_KEPT = 8
SCRATCH_PREFIX = ".edgeyard-scratch-"


def sha256(path: Path) -> str:
    """The SHA-256 of a file, in hex."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def files_in(paths: Iterable[Path]) -> Iterator[Path]:
    """Every file among `paths` or under them, in order. Hidden files in folders are skipped."""
    for path in paths:
        if path.is_file():
            yield path
        for parent, folders, names in os.walk(path, followlinks=True):
            above = {place.resolve() for place in (Path(parent), *Path(parent).parents)}
            shown = (name for name in sorted(folders) if not name.startswith((".", "__pycache__")))
            # A link back to a folder above would never end.
            folders[:] = [name for name in shown if Path(parent, name).resolve() not in above]
            files = (Path(parent, name) for name in sorted(names) if not name.startswith("."))
            yield from filter(Path.is_file, files)


def short_hash(*parts: object) -> str:
    """A hash of the parts' `repr`, short enough for a file's name."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]


def printable(name: str) -> str:
    """A file's name as valid Unicode, with each byte that is not UTF-8 written as an escape."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def cache_path(*parts: str) -> Path:
    """A place in the user's cache, which need not exist."""
    return Path(os.environ.get("EDGEYARD_CACHE") or platformdirs.user_cache_dir("edgeyard"), *parts)


def cache_dir(*parts: str) -> Path:
    """A folder in the user's cache, created if need be."""
    folder = cache_path(*parts)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def cache_entry(kind: str, name: str) -> Path:
    """The path of a cached file or folder, or a writable path to create it at.

    If the cache is read-only and lacks it, the path is in a temporary folder of this process.
    """
    with suppress(OSError):
        if (entry := cache_dir(kind) / name).exists() or os.access(entry.parent, os.W_OK):
            return entry
    return _temporary_cache(kind) / name


@cache
def _temporary_cache(kind: str) -> Path:
    folder = tempfile.mkdtemp(prefix=f"edgeyard-{kind}-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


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
    """Yield a scratch name whose file becomes `path` only if the block finishes.

    A symbolic link stays, and its target is replaced. An old file's permissions are kept.
    """
    path = Path(os.path.realpath(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f"{SCRATCH_PREFIX}{uuid.uuid4().hex}{path.suffix}")
    try:
        yield scratch
        flush(scratch)
        with suppress(OSError):  # there is none, or the file system has no permissions
            shutil.copymode(path, scratch)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def is_stream(path: Path) -> bool:
    """Whether it is a device, a pipe or this process's own output, which must not be replaced."""
    return path.exists() and not path.is_dir() and (not path.is_file() or bool(_own_output(path)))


def write_result(path: Path, contents: bytes) -> None:
    """Write a file that the user named. A plain file is replaced whole or not at all."""
    try:
        if is_stream(path):
            sys.stdout.flush()
            own = _own_output(path)
            with open(own or path, "wb", closefd=not own) as stream:
                stream.write(contents)
        else:
            _replace_or_overwrite(path, contents)
    except OSError as error:  # it names the scratch file, or none
        raise OSError(error.errno, error.strerror, str(path)) from None


def _replace_or_overwrite(path: Path, contents: bytes) -> None:
    try:
        with replacing(path) as scratch:
            scratch.write_bytes(contents)
    except OSError as error:
        # A file that is mounted by itself, or lies in a read-only folder, cannot be renamed over.
        if error.errno not in (errno.EBUSY, errno.EACCES, errno.EPERM, errno.EROFS):
            raise
        path.write_bytes(contents)


def _own_output(path: Path) -> int | None:
    """The descriptor of standard output or error, if `path` is that file."""
    for descriptor in (1, 2):
        with suppress(OSError):
            if os.path.samestat(path.stat(), os.fstat(descriptor)):
                return descriptor
    return None
