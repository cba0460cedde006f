"""Replacing a command's own files in a folder, all together and only once it has succeeded.

The folder itself stays, since it may be a mount point, a shell's working directory or the home of
other files. New files are staged, committed by one rename to `COMMITTED`, and then moved into
place. If a kill cuts that last step short, `current` finds them, and the next writer finishes it.
"""

import errno
import fcntl
import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from edgeyard import storage
from edgeyard.errors import InputError

COMMITTED = ".edgeyard-committed"
# Among the committed files: the stamp of each old file that they replace or remove.
_REPLACED = ".replaced.json"
# Flushes that wait together share the file system's journal writes.
_FLUSHING_THREADS = 16


@contextmanager
def locked(folder: Path, command: str) -> Iterator[None]:
    """Make the folder, and keep other writers out. One made here is removed if it stays empty.

    The lock is on the folder itself, so it holds whatever path or container another writer uses.
    """
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(
                f"Another {command} is writing {folder}. Wait, or choose another -o."
            ) from None
        try:
            yield
        finally:
            if is_new:
                with suppress(OSError):
                    folder.rmdir()
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # a forked child shares the descriptor
    finally:
        os.close(descriptor)


@contextmanager
def staging(folder: Path, command: str) -> Iterator[Path]:
    """Lock the folder, and yield an empty one whose files `publish` can move into it."""
    folder = folder.resolve()
    prefix = f".edgeyard-{storage.short_hash(folder.name)}-"
    with locked(folder, command):
        _move_into_place(folder)
        for stale in (*folder.glob(".edgeyard-own-*"), *folder.parent.glob(f"{prefix}*")):
            shutil.rmtree(stale, ignore_errors=True)  # left by a command that was killed
        ending = f"{uuid.uuid4().hex[:8]}.partial"
        stage = folder / f".edgeyard-own-{ending}"
        try:
            stage.mkdir()
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(folder)) from None
        try:
            # Beside the folder, a kill leaves no trace in it. A mount point refuses the move.
            with suppress(OSError):
                stage = stage.rename(folder.parent / f"{prefix}{ending}")
            yield stage
        finally:
            shutil.rmtree(stage, ignore_errors=True)
            _move_into_place(folder)  # if Ctrl-C came in the middle of it


def publish(stage: Path, folder: Path, replaced: Iterable[str]) -> None:
    """Move the staged files into the folder, and remove the old files named in `replaced`."""
    stamps = {name: _stamp(folder / name) for name in replaced}
    for name in file_names(stage):
        if name not in stamps:
            require_free(folder, name)
    (stage / _REPLACED).write_text(json.dumps(stamps))
    with ThreadPoolExecutor(_FLUSHING_THREADS) as pool:
        list(pool.map(storage.flush, [*stage.rglob("*"), stage]))
    stage.rename(folder / COMMITTED)
    storage.flush(folder)
    _move_into_place(folder)


def require_free(folder: Path, name: str) -> None:
    """Raise unless a file of that name can be made without harming another."""
    path = folder / name
    parents = (folder / parent for parent in Path(name).parents)
    for taken in (path, *(parent for parent in parents if not parent.is_dir())):
        if os.path.lexists(taken):
            raise InputError(
                f"{taken} is in the way, and edgeyard has no record of writing it. Move it, or "
                "choose another -o."
            )


def current(folder: Path, name: str) -> Path:
    """The path of a published file, even if its writer was killed before moving it into place."""
    committed = folder / COMMITTED / name
    return committed if committed.exists() else folder / name


def file_names(folder: Path) -> list[str]:
    """Every file under the folder, as a path relative to it."""
    files = (path for path in folder.rglob("*") if path.is_file())
    return sorted(path.relative_to(folder).as_posix() for path in files)


def _stamp(path: Path) -> list[int] | None:
    """A file's size and modification time, to detect a change. None if there is no such file."""
    if not os.path.lexists(path):
        return None
    status = path.lstat()
    return [status.st_size, status.st_mtime_ns]


def _move_into_place(folder: Path) -> None:
    committed = folder / COMMITTED
    if (committed / _REPLACED).exists():
        stamps = json.loads((committed / _REPLACED).read_bytes())
        new = set(file_names(committed)) - {_REPLACED}
        for name in sorted(new | stamps.keys()):
            path = folder / name
            if not _is_inside(name) or _stamp(path) not in (None, stamps.get(name)):
                continue  # it has been moved already, or someone has put another there
            if name in new:
                _move(committed / name, path)
            else:
                path.unlink(missing_ok=True)
        for parent in sorted({x for name in new | stamps.keys() for x in Path(name).parents})[::-1]:
            with suppress(OSError):
                storage.flush(folder / parent)
                if parent.parts:
                    (folder / parent).rmdir()  # only if it is empty now
    shutil.rmtree(committed, ignore_errors=True)


def _is_inside(name: str) -> bool:
    return not Path(name).is_absolute() and ".." not in Path(name).parts


def _move(source: Path, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        source.replace(path)
    except OSError as error:
        if error.errno != errno.EXDEV:  # its folder is a link to another disk
            raise
        with storage.replacing(path) as scratch:
            shutil.copyfile(source, scratch)
