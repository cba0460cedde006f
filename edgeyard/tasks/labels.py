"""Labels that lie beside frames: a folder of masks, or `labels.csv`."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from edgeyard.errors import InputError, some
from edgeyard.manifest import TaskSpec
from edgeyard.tasks import images
from edgeyard.tasks.images import Companion
from edgeyard.tasks.outputs import is_from_a_run
from edgeyard.tasks.segmentation import IGNORED, PALETTE
from edgeyard.tasks.tables import read_table

_TABLE = "labels.csv"
_MASTR_CLASSES, _MASTR_IGNORED = 3, 4
_LOSSLESS = (".png", ".bmp", ".pgm", ".tif", ".tiff")


def find(spec: TaskSpec, path: Path, frames: Path, masks: Path | None) -> Companion | None:
    """Reads a frame's truth, given its name and shape. None where the data has no labels."""
    if spec.kind == "segmentation" and masks:
        predicted = any(is_from_a_run(folder) for folder in (masks, masks.parent))
        return None if predicted else _masks(masks, len(spec.classes))
    table = next(filter(Path.is_file, (path / _TABLE, frames / _TABLE)), None)
    return _classes(table, spec.classes) if spec.kind == "classification" and table else None


def _masks(folder: Path, classes: int) -> Companion:
    files = images.files_by_name(folder, _LOSSLESS)

    def truth(name: str, shape: tuple[int, ...]) -> dict[str, Any]:
        path = files.get(name) or files.get(f"{name}m")
        if path is None:
            raise InputError(f"{folder} has no mask for '{name}'. Add {name}.png.")
        mask = _class_ids(path, classes)
        if mask.shape != shape[:2]:
            raise InputError(
                f"{path} is {mask.shape[0]}x{mask.shape[1]}, and its frame {shape[0]}x{shape[1]}. "
                "Save them at one size."
            )
        return {"mask": mask}

    return truth


def _class_ids(path: Path, classes: int) -> np.ndarray:
    try:
        with Image.open(path) as image:  # OpenCV would turn a palette's indices into colours
            ids = np.array(image.convert("RGB") if len(image.getbands()) > 1 else image, np.int32)
    except (OSError, Image.DecompressionBombError) as error:
        raise InputError(f"{path} is not a whole image. Copy it again.") from error
    if ids.ndim == 3:
        colours, ids = ids, np.where((ids == ids[..., :1]).all(2), ids[..., 0], -1)
        if ids.min() < 0:
            ids[:] = -1
            for index, colour in enumerate(PALETTE[:classes]):
                ids[(colours == colour).all(2)] = index
    if classes == _MASTR_CLASSES:
        ids[ids == _MASTR_IGNORED] = IGNORED
    present = set(ids[np.diff(ids, prepend=-2) != 0].tolist())  # one from each run
    if classes == 2 and IGNORED in present and 1 not in present:
        raise InputError(f"{path} holds 255, which means ignore. Save the second class as 1.")
    if unknown := present - {*range(classes), IGNORED}:
        found = "colours of no class" if -1 in unknown else f"the values {some(sorted(unknown))}"
        raise InputError(
            f"{path} holds {found}. Save class ids from 0 to {classes - 1}, and 255 to ignore."
        )
    return ids.astype(np.uint8)


def _classes(table: Path, names: tuple[str, ...]) -> Companion:
    aliases = dict.fromkeys(("filename", "frame", "image", "name"), "file") | {"class": "label"}
    labels: dict[str, int] = {}
    indices = {str(index): index for index in range(len(names))}
    indices |= {name: index for index, name in enumerate(names) if names.count(name) == 1}
    for row in read_table(table, ("file", "label"), aliases):
        text = row.cells["label"]
        label = indices.get(text, indices.get(text.removesuffix(f"{row.decimal_mark}0")))
        if label is None:
            raise InputError(
                f"{table}, line {row.line}: '{text}' is not one of the model's {len(names)} "
                "classes. Write a class's name, or its index from 0."
            )
        if labels.setdefault(images.frame_key(row.cells["file"]), label) != label:
            raise InputError(f"{table}, line {row.line} gives a frame a second label. Keep one.")

    def truth(name: str, shape: tuple[int, ...]) -> dict[str, Any]:
        if (label := labels.get(images.frame_key(name))) is None:
            raise InputError(f"{table} has no row for '{name}'. Add one, or remove the frame.")
        return {"label": label}

    return truth
