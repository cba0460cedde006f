"""Finding and decoding image files."""

import io
from collections.abc import Callable, Collection, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

import cv2
import numpy as np
from PIL import Image

from edgeyard.errors import InputError

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".pgm", ".ppm", ".tif", ".tiff", ".webp")
MOST_PIXELS = 80 * 10**6
# From a frame's name and shape to one further input of the model.
Companion = Callable[[str, tuple[int, ...]], Any]


def files_by_name(folder: Path, suffixes: Collection[str]) -> dict[str, Path]:
    """The folder's files of those kinds, in order, by name without suffix. Hidden ones are left."""
    files: dict[str, Path] = {}
    for path in sorted(folder.iterdir()):
        if path.suffix.lower() in suffixes and not path.name.startswith(".") and path.is_file():
            if path.stem in files:
                raise InputError(f"{files[path.stem]} and {path.name} share a name. Rename one.")
            files[path.stem] = path
    return files


def by_frame(
    path: Path, suffixes: Sequence[str], read: Callable[[Path], Any], what: str
) -> Companion:
    """From a folder, the file named as each frame. A single file serves every frame."""
    if not path.is_dir():
        contents = read(path)
        return lambda name, shape: contents
    files = files_by_name(path, suffixes)

    def for_frame(name: str, shape: tuple[int, ...]) -> Any:
        if name not in files:
            raise InputError(f"{path} has no {what} for '{name}'. Add {name}{suffixes[0]}.")
        return read(files[name])

    return for_frame


def read_frame(path: Path) -> np.ndarray:
    """Upright uint8 RGB, whatever the file's depth, channels and EXIF rotation."""
    return cv2.cvtColor(_decode(path, cv2.IMREAD_COLOR), cv2.COLOR_BGR2RGB)


def read_mask(path: Path) -> np.ndarray:
    """0 and 1, from a file of 0 and 1 or of black and white. Halfway ignores JPEG's ringing."""
    levels = _decode(path, cv2.IMREAD_GRAYSCALE | cv2.IMREAD_ANYDEPTH)
    return (levels > levels.max() / 2).view(np.uint8)


def _decode(path: Path, flags: int) -> np.ndarray:
    contents = path.read_bytes()
    try:
        with Image.open(io.BytesIO(contents)) as header:
            pixels = header.width * header.height
    except Image.DecompressionBombError:
        pixels = MOST_PIXELS + 1
    except OSError:  # OpenCV reads some that Pillow cannot
        pixels = 0
    if pixels > MOST_PIXELS:
        raise InputError(f"{path} has over {MOST_PIXELS // 10**6} megapixels. Make it smaller.")
    try:
        image = cv2.imdecode(np.frombuffer(contents, np.uint8), flags)
    except cv2.error:
        image = None
    if image is None:
        raise InputError(f"{path} is not a whole image. Copy it again, or remove it.")
    return image


def frame_key(name: str) -> str:
    """One spelling for the ways in which a table can name a frame."""
    path = PureWindowsPath(name)  # splits at either slash
    stem = path.stem if path.suffix.lower() in SUFFIXES else path.name
    return str(int(stem)) if stem.isdecimal() else stem  # spreadsheets drop leading zeros
