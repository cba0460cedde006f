"""Reading the kernel's small text files."""

from pathlib import Path

# Tests put a board's tree in its place.
ROOT = Path("/")


def find(pattern: str) -> list[Path]:
    return sorted(ROOT.glob(pattern))


def text(path: Path | str) -> str | None:
    """None for a file that is absent or barred, or whose sensor is switched off."""
    try:
        # Unbuffered, because a zone that is off gives EAGAIN, and that reads as None.
        with (ROOT / path).open("rb", buffering=0) as file:
            contents = file.read()
    except OSError:
        return None
    return (contents or b"").decode(errors="replace").strip("\0 \n") or None


def number(path: Path | str) -> int | None:
    found = text(path)
    return int(found) if found and found.removeprefix("-").isdecimal() else None
