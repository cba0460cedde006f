"""Where engines and kernel timings are kept between runs."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from edgeyard import storage
from edgeyard.bundle import ENGINES, Bundle


def _in_cache(name: str) -> Path | None:
    with suppress(OSError):  # a board's root may be read-only
        return storage.cache_dir(ENGINES) / name
    return None


def stored(bundle: Bundle, name: str) -> Iterator[Path]:
    if (beside := bundle.path / ENGINES / name).is_file():
        yield beside
    if (cached := _in_cache(name)) and cached.is_file():
        yield cached


def keep(bundle: Bundle, name: str, engine: bytes) -> Path:
    """In the bundle, or in the cache if the bundle cannot be written."""
    try:
        return _write(bundle.path / ENGINES / name, engine)
    except OSError:
        return _write(storage.cache_dir(ENGINES) / name, engine)


def _write(path: Path, engine: bytes) -> Path:
    with storage.replacing(path) as scratch:
        scratch.write_bytes(engine)
    for folder in (path.parent, path.parent.parent):  # so that the new names outlast a power cut
        storage.flush(folder)
    return path


def timing_cache(runtime: str) -> Path | None:
    """One for all bundles, since networks share kernels."""
    return _in_cache(f"{storage.short_hash(runtime)}.timings")
