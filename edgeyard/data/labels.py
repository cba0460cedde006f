"""Labels that lie beside frames: a folder of masks, or `labels.csv`."""

from pathlib import Path
from typing import Any

import numpy as np

from edgeyard.data import images
from edgeyard.data.class_names import ClassNames
from edgeyard.data.data_sets import beside
from edgeyard.data.images import AuxiliaryReader
from edgeyard.data.tables import FRAME_ALIASES, read_table
from edgeyard.errors import InputError, format_list
from edgeyard.manifest import TaskSpec
from edgeyard.tasks.outputs import is_from_a_run
from edgeyard.tasks.segmentation import IGNORED, PALETTE

_TABLE = "labels.csv"
_MASTR_CLASSES, _MASTR_IGNORED = 3, 4
_LOSSLESS = (".png", ".bmp", ".pgm", ".tif", ".tiff")


def find(spec: TaskSpec, path: Path, frames: Path, masks: Path | None) -> AuxiliaryReader | None:
    """Reads a frame's truth, given its name and shape. None where the data has no labels."""
    if spec.kind == "segmentation" and masks:
        return None if is_from_a_run(masks) else _masks(masks, len(spec.classes))
    table = beside(path, _TABLE) if path.is_dir() else None
    table = table or beside(frames, _TABLE)
    return _classes(table, spec.classes) if spec.kind == "classification" and table else None


def _masks(folder: Path, classes: int) -> AuxiliaryReader:
    files = images.files_by_name(folder, _LOSSLESS)

    def truth(name: str, shape: tuple[int, ...]) -> dict[str, Any]:
        path = files.get(name) or files.get(f"{name}m")
        if path is None:
            raise InputError(f"{folder} has no mask for '{name}'. Add {name}.png.")
        mask = _class_ids(path, classes)
        images.require_same_way_up(mask, shape, str(path))
        if mask.shape != shape[:2]:
            raise InputError(
                f"{path} is {mask.shape[0]}x{mask.shape[1]}, and its frame {shape[0]}x{shape[1]}. "
                "Save them at one size."
            )
        return {"mask": mask}

    return truth


def _class_ids(path: Path, classes: int) -> np.ndarray:
    values, palette = images.read_ids(path)
    if palette is not None:
        values = _through_palette(values, palette, classes)
    if values.dtype != np.uint8 and not np.isin(values, range(IGNORED + 1)).all():
        raise InputError(
            f"{path} holds values from {values.min():g} to {values.max():g}, not all of them "
            "class ids. Save each class's index, below 255, and 255 to ignore."
        )
    ids = values.astype(np.int16)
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
        found = (
            "colours of no class" if -1 in unknown else f"the values {format_list(sorted(unknown))}"
        )
        raise InputError(
            f"{path} holds {found}. Save class ids from 0 to {classes - 1}, and 255 to ignore."
        )
    return ids.astype(np.uint8)


def _through_palette(indices: np.ndarray, palette: np.ndarray, classes: int) -> np.ndarray:
    """The indices, unless an optimiser has made a palette of what were ids as grey levels."""
    greys = palette[:, 0]
    are_ids = (palette == greys[:, None]).all() and ((greys < classes) | (greys == IGNORED)).all()
    # Black and white alone are how a mask of two classes is usually shown.
    if are_ids and not np.isin(greys, (0, IGNORED)).all():
        return greys.astype(np.uint8).take(indices, mode="clip")
    return indices


def _classes(table: Path, names: tuple[str, ...]) -> AuxiliaryReader:
    aliases = dict.fromkeys((*FRAME_ALIASES, "name"), "file") | {"class": "label"}
    labels: dict[str, int] = {}
    classes = ClassNames(names)
    for row in read_table(table, ("file", "label"), aliases):
        text = row.cells["label"]
        label = classes.by_name_or_index(text, row.decimal_mark)
        if label is None:
            raise InputError(
                f"{table}, line {row.line}: '{text}' is not one of the model's {len(names)} "
                f"classes ({format_list(names)}). Write one class's name, or its index from 0."
            )
        if labels.setdefault(images.frame_key(row.cells["file"]), label) != label:
            raise InputError(f"{table}, line {row.line} gives a frame a second label. Keep one.")

    def truth(name: str, shape: tuple[int, ...]) -> dict[str, Any]:
        if (label := labels.get(images.frame_key(name))) is None:
            raise InputError(f"{table} has no row for '{name}'. Add one, or remove the frame.")
        return {"label": label}

    return truth
