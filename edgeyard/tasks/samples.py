"""Reading a file, a folder or a video as samples for a task."""

import itertools
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from edgeyard.errors import InputError, gist
from edgeyard.tasks import data_sets, images, radar
from edgeyard.tasks.base import Task, TensorTask
from edgeyard.tasks.horizon import horizon_source
from edgeyard.tasks.images import Companion

_ARRAYS = (".npy", ".npz")
_VIDEOS = (".avi", ".h264", ".h265", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".webm")


@dataclass(frozen=True)
class Extras:
    """Where the inputs beside the frame come from."""

    horizon: Path | None = None
    intrinsics: Sequence[float] | None = None
    radar: Path | None = None
    prompt: str | None = None


class Samples:
    """Named samples, read one at a time."""

    def __init__(self, path: Path, task: Task, extras: Extras | None = None) -> None:
        if not path.exists():
            raise InputError(f"{path} does not exist. Check the path.")
        self._path, self._task, extras = path, task, extras or Extras()
        self.video_fps: float | None = None
        self._files: dict[str, Path] = {}
        takes_frames = not isinstance(task, TensorTask)
        if takes_frames and path.suffix.lower() in _VIDEOS:
            video = cv2.VideoCapture(str(path.resolve()))
            self.count = max(0, int(video.get(cv2.CAP_PROP_FRAME_COUNT)))
            self.video_fps = video.get(cv2.CAP_PROP_FPS) or 25.0
            video.release()
        elif takes_frames and path.suffix.lower() in data_sets.SUFFIXES:
            data_set = data_sets.read_data_set(path)
            self._files, self.count = data_set.frames, len(data_set.frames)
            if not self.count:
                raise InputError(f"{path} leads to no frames. Check its image_dir and image_list.")
            if "imu" in task.input_names:
                extras = replace(extras, horizon=extras.horizon or data_set.horizons)
        else:
            self._files = _find(path, (*images.SUFFIXES, *_ARRAYS) if takes_frames else _ARRAYS)
            self.count = len(self._files)
        stored_whole = self._files and all(map(_is_array, self._files.values()))
        self._companions = {} if stored_whole else _companions(path, task, extras)

    def __iter__(self) -> Iterator[tuple[str, dict[str, Any]]]:
        return self.spread(None)

    def spread(self, most: int | None) -> Iterator[tuple[str, dict[str, Any]]]:
        """Up to `most` samples, at even steps through all of them."""
        step = max(1, self.count // most) if most else 1
        stop = step * most if most else None
        if self.video_fps is not None:
            for name, frame in itertools.islice(self._video_frames(), 0, stop, step):
                yield name, self._with_companions(name, frame)
        for name, path in itertools.islice(self._files.items(), 0, stop, step):
            if _is_array(path):
                yield name, self._read_arrays(path)
            else:
                yield name, self._with_companions(name, images.read_frame(path))

    def _with_companions(self, name: str, frame: np.ndarray) -> dict[str, Any]:
        further = {key: read(name, frame.shape) for key, read in self._companions.items()}
        return {"image": frame, **further}

    def _video_frames(self) -> Iterator[tuple[str, np.ndarray]]:
        video = cv2.VideoCapture(str(self._path.resolve()))
        try:
            for index in itertools.count():
                decoded, frame = video.read()
                if not decoded and index == 0:
                    raise InputError(f"{self._path} has no readable frames. Convert it to MP4.")
                if not decoded:
                    return
                yield f"{index:06d}", cv2.cvtColor(frame, cv2.COLOR_BGR2RGB)
        finally:
            video.release()

    def _read_arrays(self, path: Path) -> dict[str, Any]:
        names = self._task.input_names
        try:
            stored = np.load(path)
            if isinstance(stored, np.ndarray):
                sample = {names[0]: stored}
            else:
                with stored:
                    sample = {name: stored[name][()] for name in names if name in stored}
            self._task.prepare(sample)
        except (ValueError, EOFError, zipfile.BadZipFile) as error:
            raise InputError(f"{path}: {gist(error)}") from error
        return sample


def _is_array(path: Path) -> bool:
    return path.suffix.lower() in _ARRAYS


def _find(path: Path, suffixes: tuple[str, ...]) -> dict[str, Path]:
    if path.is_file():
        files = {path.stem: path} if path.suffix.lower() in suffixes else {}
    else:
        folder = next((path / name for name in ("images", "image") if (path / name).is_dir()), path)
        files = images.files_by_name(folder, suffixes)
        # Arrays beside frames are labels or notes, not samples.
        files = {name: file for name, file in files.items() if not _is_array(file)} or files
    if not files:
        kinds = "an image, a folder of images or a video"
        if suffixes == _ARRAYS:
            kinds = ".npz files keyed by input name, or .npy files for a single input"
        raise InputError(f"{path} holds nothing that this model takes. Give {kinds}.")
    return files


def _companions(path: Path, task: Task, extras: Extras) -> dict[str, Companion]:
    for name, option in (("imu", "horizon"), ("radar", "radar"), ("prompt", "prompt")):
        if getattr(extras, option) is not None and name not in task.input_names:
            raise InputError(f"This model takes no {option}. Leave out --{option}.")
    companions: dict[str, Companion] = {}
    if "imu" in task.input_names:
        horizon = extras.horizon or _beside(path, "imus")
        if horizon is None:
            raise InputError(
                "This model needs the horizon for each frame. Give --horizon a folder of masks, "
                "one mask, or a CSV of roll and pitch; or keep masks in imus/ beside images/."
            )
        companions["imu"] = horizon_source(horizon, extras.intrinsics)
    if "radar" in task.input_names:
        returns = extras.radar or _beside(path, "radar")
        if returns is None:
            raise InputError(
                "This model needs radar for each frame. Give --radar a CSV file or a folder of "
                "them, or keep them in radar/ beside image/."
            )
        companions["radar"] = images.by_frame(returns, radar.SUFFIXES, radar.read_radar, "radar")
    if "prompt" in task.input_names:
        if extras.prompt is None:
            raise InputError(
                "This model needs a sentence. Give one, as in --prompt 'the red buoy'."
            )
        companions["prompt"] = lambda name, shape: extras.prompt
    return companions


def _beside(path: Path, name: str) -> Path | None:
    """A data set's folder of that name, given the set, its frames' folder or one frame."""
    folder = path.absolute() if path.is_dir() else path.absolute().parent
    root = folder.parent if folder.name in ("images", "image") else folder
    return root / name if (root / name).is_dir() else None
