"""Running a bundle over files, and writing the answers."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from edgeyard.bundle import Tensors
from edgeyard.errors import InputError
from edgeyard.manifest import UNTRAINED
from edgeyard.runtimes.runner import Runner
from edgeyard.tasks.base import Inputs
from edgeyard.tasks.data_sets import FRAME_FOLDERS
from edgeyard.tasks.outputs import OutputFolder
from edgeyard.tasks.samples import Samples

Item = TypeVar("Item")
# Samples that may wait on either side of the model. This is what keeps memory flat.
_AHEAD = 4


def apply(
    runner: Runner, samples: Samples, out: Path, emulated: bool, mods: bool = False
) -> Iterator[str]:
    """Yields each sample's name once its answer is written. Files move while the model runs."""
    manifest, task = runner.manifest, runner.task
    if mods and (not manifest.task or manifest.task.classes != ("obstacle", "water", "sky")):
        raise InputError("MODS scores masks of obstacle, water and sky. Leave out --mods.")
    record = {
        "model": manifest.model.model_dump(),
        "target": manifest.target,
        "precision": manifest.precision,
        "runtime": runner.backend.description,
        "emulated": emulated,
        "classes": manifest.task.classes if manifest.task else None,
    }
    note = UNTRAINED if manifest.model.untrained else ""
    place = samples.place.parent if samples.place.name in FRAME_FOLDERS else samples.place

    def write(name: str, inputs: Inputs, outputs: Future[Tensors]) -> str:
        answer = task.finish(outputs.result(), inputs)
        task.save(folder, name, inputs, answer)
        if mods:
            folder.save_for_mods(place.name, name, answer["mask"])
        return name

    prepared = ((name, inputs, runner.prepare(inputs)) for name, inputs in samples)
    with (
        OutputFolder(out, record, note, samples.video_fps) as folder,
        ThreadPoolExecutor(1) as writer,
        ThreadPoolExecutor(runner.backend.lanes) as device,
    ):
        writing: deque[Future[str]] = deque()
        for name, inputs, feeds in _read_ahead(prepared):
            outputs: Future[Tensors] = device.submit(runner.backend.infer, feeds)
            writing.append(writer.submit(write, name, inputs, outputs))
            if len(writing) > _AHEAD:
                yield writing.popleft().result()
        yield from (written.result() for written in writing)


def _read_ahead(items: Iterator[Item]) -> Iterator[Item]:
    with ThreadPoolExecutor(1) as reader:
        reading = deque(reader.submit(next, items, None) for _ in range(_AHEAD))
        while (item := reading.popleft().result()) is not None:
            reading.append(reader.submit(next, items, None))
            yield item
