"""The folder that `edgeyard run` writes."""

import csv
import json
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image, PngImagePlugin

from edgeyard.bundle import Tensors
from edgeyard.errors import InputError, PrerequisiteError
from edgeyard.tasks.tables import inert

RECORD = "run.json"
_FORMAT = "edgeyard-run"
# Obstacles black, water red and sky green.
_MODS_BGR = np.array([(0, 0, 0), (0, 0, 255), (0, 255, 0)], np.uint8)
_WRITTEN = (RECORD, "masks", "mods", "overlays", "outputs", "overlay.mp4", "predictions.csv")


def is_from_a_run(folder: Path) -> bool:
    record = folder / RECORD
    return record.is_file() and _FORMAT.encode() in record.read_bytes()


class OutputFolder(ExitStack):
    """Writes answers. `note` says what a reader must know of them, and goes on each."""

    def __init__(
        self, path: Path, record: Mapping[str, Any], note: str, video_fps: float | None
    ) -> None:
        super().__init__()
        self.path, self.note, self._video_fps = path, note, video_fps
        self._video: Any = None
        self._table: Any = None
        self._require_ours()
        path.mkdir(parents=True, exist_ok=True)
        text = json.dumps({"format": _FORMAT, **record, "note": note}, indent=1)
        (path / RECORD).write_text(text + "\n", encoding="utf-8")

    def _require_ours(self) -> None:
        # A data set keeps its labels in `masks` too.
        if is_from_a_run(self.path):
            return
        for name in _WRITTEN:
            if (self.path / name).exists():
                raise InputError(f"{self.path / name} is not from a run. Choose another -o.")

    def _file(self, kind: str, name: str) -> Path:
        path = self.path / kind / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def save_mask(self, name: str, mask: np.ndarray) -> None:
        path = self._file("masks", f"{name}.png")
        if not self.note:  # OpenCV is three times as fast, but cannot write text
            path.write_bytes(cv2.imencode(".png", mask)[1])
            return
        text = PngImagePlugin.PngInfo()
        text.add_text("Warning", self.note)
        Image.fromarray(mask).save(path, pnginfo=text, compress_level=1)

    def save_overlay(self, name: str, picture: np.ndarray) -> None:
        picture = cv2.cvtColor(picture, cv2.COLOR_RGB2BGR)
        if self.note:
            cv2.rectangle(picture, (0, 0), (picture.shape[1], 18), (0, 0, 0), cv2.FILLED)
            cv2.putText(picture, self.note, (4, 13), cv2.FONT_HERSHEY_SIMPLEX, 0.4, (255, 255, 255))
        if self._video_fps is None:
            self._file("overlays", f"{name}.jpg").write_bytes(cv2.imencode(".jpg", picture)[1])
            return
        if self._video is None:
            path, codec = self.path / "overlay.mp4", cv2.VideoWriter.fourcc(*"mp4v")
            self._video = cv2.VideoWriter(str(path), codec, self._video_fps, picture.shape[1::-1])
            self.callback(self._video.release)
            if not self._video.isOpened():
                raise PrerequisiteError(f"OpenCV cannot write {path}. Install it with FFmpeg.")
        self._video.write(picture)

    def save_for_mods(self, sequence: str, name: str, mask: np.ndarray) -> None:
        picture = cv2.imencode(".png", _MODS_BGR[mask])[1]
        self._file("mods", f"{sequence}/{name}.png").write_bytes(picture)

    def save_arrays(self, name: str, arrays: Tensors) -> None:
        contents: dict[str, Any] = dict(arrays)
        np.savez(self._file("outputs", f"{name}.npz"), **contents)

    def add_rows(self, columns: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
        note = [self.note] if self.note else []
        if self._table is None:
            file = (self.path / "predictions.csv").open("w", newline="", encoding="utf-8")
            self._table = csv.writer(self.enter_context(file))
            self._table.writerow([*columns, *(["note"] if note else [])])
        self._table.writerows([*map(inert, row), *note] for row in rows)
