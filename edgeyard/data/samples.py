"""Reading a file, a folder, a video or a data set as samples for a task."""

import os
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from edgeyard.data import coco, data_sets, images, labels, radar, video
from edgeyard.data.bit_depth import BitDepth
from edgeyard.data.data_sets import beside
from edgeyard.data.horizon import MODS_LISTING, horizon_source
from edgeyard.data.images import AuxiliaryReader
from edgeyard.data.options import DataOptions
from edgeyard.data.synthetic import Purpose, SyntheticSamples
from edgeyard.errors import InputError, first_line
from edgeyard.tasks.base import FrameTask, Task

_ARRAYS = (".npy", ".npz")
_SURVEYED_FOR_DEPTH = 64


@dataclass(frozen=True)
class Sample:
    """One set of inputs for a model, with its labels if they were asked for."""

    name: str
    inputs: dict[str, Any]
    # The labels, in the frame's pixels and under an answer's names: mask, boxes, classes, label.
    truth: dict[str, Any] | None = None


class Samples:
    """Named samples, read one at a time. `purpose` keeps synthetic scenes for each use apart."""

    def __init__(
        self,
        path: Path,
        task: Task,
        extras: DataOptions | None = None,
        purpose: Purpose = "evaluate",
    ) -> None:
        self._path, self._task, extras = path, task, extras or DataOptions()
        self._spec = task.spec if isinstance(task, FrameTask) else None
        self.description = os.fsencode(path.absolute().name).decode(errors="replace")
        self.video_fps: float | None = None
        self._video: video.Video | None = None
        self._depth = BitDepth(extras.bit_depth, self._survey_levels)
        self._files: list[tuple[str, Path]] = []
        self._masks: Path | None = None
        self._annotated: list[coco.Entry] = []
        self._synthetic = SyntheticSamples.named(path, task, purpose)
        require_taken(task, extras)
        if self._synthetic:
            if extras != DataOptions():
                raise InputError("Synthetic scenes come whole. Give --data synthetic alone.")
            self.count, self.description = self._synthetic.count, "synthetic scenes"
            return
        if not path.exists():
            raise InputError(f"{path} does not exist. Check the path.")
        extras = self._index(extras)
        if extras.split and not self._annotated:
            raise InputError(f"{path} has no named splits. Leave out --split.")
        stored_whole = self._files and all(_is_array(file) for _, file in self._files)
        if stored_whole and extras != DataOptions():
            raise InputError(f"The arrays in {path} hold every input. Give none beside them.")
        own = {"image", "prompt"} if self._annotated else {"image"}
        wanted = () if stored_whole else [name for name in task.input_names if name not in own]
        names = [file.stem for _, file in self._files] or map(frame_name, range(self.count))
        self._auxiliary = auxiliary_readers(path, wanted, extras, names)

    def _index(self, extras: DataOptions) -> DataOptions:
        path, spec = self._path, self._spec
        if spec and path.suffix.lower() in video.SUFFIXES and not path.is_dir():
            self._video = video.Video(path)
            self.count, self.video_fps = self._video.count, self._video.fps
            return extras
        if spec and path.suffix.lower() in data_sets.SUFFIXES:
            data_set = data_sets.read_data_set(path)
            self._files, self._masks = list(data_set.frames.items()), data_set.masks
            if not self._files:
                raise InputError(f"{path} leads to no frames. Check its image_dir and image_list.")
            extras = extras.model_copy(update={"horizon": extras.horizon or data_set.horizons})
        elif spec and extras.prompt is None and (listing := coco.find(path, spec)):
            self._annotated = coco.read_entries(listing, spec, extras.split)
            self._files = [(entry.name, entry.file) for entry in self._annotated]
        else:
            suffixes = (*images.SUFFIXES, *_ARRAYS) if spec else _ARRAYS
            self._files = [*_find(path, suffixes, (extras.horizon, extras.radar)).items()]
            self._masks = beside(path, "masks")
        self.count = len(self._files)
        return extras

    @cached_property
    def _labels(self) -> AuxiliaryReader | None:
        if not self._spec or not self._files:
            return None
        return labels.find(self._spec, self._path, self._files[0][1].parent, self._masks)

    @property
    def labelled(self) -> bool:
        return bool(self._synthetic or self._annotated or self._labels)

    @property
    def place(self) -> Path:
        """The folder or the video that holds the frames."""
        return (self._files[0][1].parent if self._files else self._path).absolute()

    def in_split(self, name: str) -> Sequence[int]:
        """The samples that the data set itself puts in that split."""
        return [index for index, entry in enumerate(self._annotated) if entry.split == name]

    def frame_boundary(self, indices: Sequence[int], cut: int) -> int:
        """`cut`, moved back until it parts no frame's prompts."""
        files = self._files
        while cut and files and files[indices[cut]][1] == files[indices[cut - 1]][1]:
            cut -= 1
        return cut

    def __iter__(self) -> Iterator[tuple[str, dict[str, Any]]]:
        return ((sample.name, sample.inputs) for sample in self.read())

    def read(self, indices: Iterable[int] | None = None, truth: bool = False) -> Iterator[Sample]:
        """Those samples, or all. A video gives them in its own order."""
        if self._video:
            for index, levels in self._video.frames(None if indices is None else set(indices)):
                name, frame = frame_name(index), self._depth.to_uint8(levels, self._path)
                yield Sample(name, self._with_auxiliary(name, frame))
            return
        for index in range(self.count) if indices is None else indices:
            if self._synthetic:
                yield Sample(f"synthetic_{index:06d}", *self._synthetic[index])
            else:
                yield self._from_file(index, truth)

    def _from_file(self, index: int, truth: bool) -> Sample:
        name, path = self._files[index]
        if _is_array(path):
            inputs = self._read_arrays(path)
        else:
            inputs = self._with_auxiliary(path.stem, images.read_frame(path, self._depth))
        if self._annotated:
            entry = self._annotated[index]
            inputs |= {"prompt": entry.prompt} if entry.prompt else {}
            return Sample(name, inputs, entry.truth(inputs["image"].shape) if truth else None)
        if truth and self._labels:
            return Sample(name, inputs, self._labels(name, inputs["image"].shape))
        return Sample(name, inputs)

    def _with_auxiliary(self, name: str, frame: np.ndarray) -> dict[str, Any]:
        further = {key: read(name, frame.shape) for key, read in self._auxiliary.items()}
        return {"image": frame, **further}

    def _survey_levels(self) -> Iterator[np.ndarray]:
        indices = spread(range(self.count), _SURVEYED_FOR_DEPTH)
        if self._video:
            return (levels for _, levels in self._video.frames(set(indices)))
        return (images.read_levels(self._files[index][1])[0] for index in indices)

    def _read_arrays(self, path: Path) -> dict[str, Any]:
        names = self._task.input_names
        try:
            stored = np.load(path)
            if isinstance(stored, np.ndarray):
                sample = {names[0]: stored}
            else:
                with stored:
                    sample = {name: stored[name][()] for name in names if name in stored}
            self._task.preprocess(sample)
        except (ValueError, EOFError, zipfile.BadZipFile) as error:
            raise InputError(f"{path}: {first_line(error)}") from error
        return sample


def frame_name(index: int) -> str:
    """The name of a video's or a camera's frame."""
    return f"{index:06d}"


def spread(indices: Sequence[int], most: int) -> Sequence[int]:
    """Up to `most` of them, at even steps through all."""
    if len(indices) <= most:
        return indices
    return [indices[step * len(indices) // most] for step in range(most)]


def _is_array(path: Path) -> bool:
    return path.suffix.lower() in _ARRAYS


def _find(path: Path, suffixes: tuple[str, ...], given: Iterable[Path | None]) -> dict[str, Path]:
    if path.is_file():
        files = {path.stem: path} if path.suffix.lower() in suffixes else {}
    else:
        folder = data_sets.frames_in(path)
        files = images.files_by_name(folder, suffixes)
        # Arrays beside frames are labels or notes, not samples.
        files = {name: file for name, file in files.items() if not _is_array(file)} or files
        data_sets.warn_of_skipped(path, folder, files, suffixes, given)
    if not files:
        kinds = "an image, a folder of images or a video"
        if suffixes == _ARRAYS:
            kinds = ".npz files keyed by input name, or .npy files for a single input"
        raise InputError(f"{path} holds nothing that this model takes. Give {kinds}.")
    return files


def require_taken(task: Task, extras: DataOptions) -> None:
    for name, option in (("imu", "horizon"), ("radar", "radar"), ("prompt", "prompt")):
        if getattr(extras, option) is not None and name not in task.input_names:
            raise InputError(f"This model takes no {option}. Leave out --{option}.")


def auxiliary_readers(
    path: Path, wanted: Sequence[str], extras: DataOptions, names: Iterable[str] | None = None
) -> dict[str, AuxiliaryReader]:
    """A reader for each wanted input. `names` are the frames', where they are known."""
    readers: dict[str, AuxiliaryReader] = {}
    if "imu" in wanted:
        horizon = extras.horizon or beside(path, MODS_LISTING) or beside(path, "imus")
        if horizon is None:
            raise InputError(
                "This model needs the horizon for each frame. Give --horizon a folder of masks, "
                "one mask, or a CSV of roll and pitch; or keep masks in imus/ beside images/."
            )
        readers["imu"] = horizon_source(horizon, extras.intrinsics)
    if "radar" in wanted:
        returns = extras.radar or beside(path, "radar")
        if returns is None:
            raise InputError(
                "This model needs radar for each frame. Give --radar a CSV file or a folder of "
                "them, or keep them in radar/ beside image/."
            )
        readers["radar"] = radar.radar_source(returns, names)
    if "prompt" in wanted:
        if extras.prompt is None:
            raise InputError(
                "This model needs a sentence. Give one, as in --prompt 'the red buoy'."
            )
        readers["prompt"] = lambda name, shape: extras.prompt
    return readers
