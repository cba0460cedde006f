"""The cache of models that a CPU runtime has compiled. Neither runtime notices damaged weights."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from edgeyard import storage
from edgeyard.runtimes.backend import Settings, cpu_info


@contextmanager
def checked_folder(settings: Settings, *key: object) -> Iterator[Path | None]:
    """Yield the folder for one model on this kind of CPU, or None if no cache can be used.

    Damaged files are deleted first, and the hashes of those that the block adds are recorded.
    """
    cpu = cpu_info("flags", "Features")
    folder = storage.recent_dir("compiled", cpu, *key) if settings.cache else None
    if folder and storage.printable(str(folder)) != str(folder):
        folder = None  # the runtimes write only to names in UTF-8
    try:
        intact = _delete_damaged(folder) if folder else set()
    except OSError:
        folder = None
    yield folder
    if folder:
        with suppress(OSError):
            for path in _files(folder) - intact:
                _record_of(path).mkdir(exist_ok=True)


def _delete_damaged(folder: Path) -> set[Path]:
    """Returns the files that are left."""
    files = _files(folder)
    intact = {path for path in files if _record_of(path).exists()}
    for path in files - intact:
        path.unlink()
    return intact


def _files(folder: Path) -> set[Path]:
    return {path for path in folder.iterdir() if path.is_file()}


def _record_of(path: Path) -> Path:
    """An empty folder named by the file's hash, which a crash cannot leave half written."""
    return path.with_name(f"sha256-{storage.sha256(path)}")
