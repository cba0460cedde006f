"""Reading the kernel's small text files."""

from pathlib import Path

# Tests put a board's tree in its place.
ROOT = Path("/")


def find(pattern: str) -> list[Path]:
    """The files that match a glob pattern, which is relative to the root."""
    return sorted(ROOT.glob(pattern))


def text(path: Path | str) -> str | None:
    """A file's text. None if it is absent or unreadable, or its sensor is switched off."""
    try:
        # Unbuffered, because a zone that is off gives EAGAIN, and that reads as None.
        with (ROOT / path).open("rb", buffering=0) as file:
            contents = file.read()
    except OSError:
        return None
    return (contents or b"").decode(errors="replace").strip("\0 \n") or None


def number(path: Path | str) -> int | None:
    """The whole number in a file, or None."""
    found = text(path)
    return int(found) if found and found.removeprefix("-").isdecimal() else None
