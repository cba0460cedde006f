"""Running a bundle over files, and writing the answers."""

from collections.abc import Callable, Iterable
from contextlib import closing, nullcontext, suppress
from pathlib import Path

from edgeyard.bundle import Tensors
from edgeyard.data.data_sets import FRAME_FOLDERS
from edgeyard.data.samples import Samples
from edgeyard.errors import InputError
from edgeyard.manifest import UNTRAINED
from edgeyard.runtimes.camera_samples import CameraSamples
from edgeyard.runtimes.overlap import overlapped
from edgeyard.runtimes.runner import Runner, require_finite
from edgeyard.tasks.base import Inputs
from edgeyard.tasks.outputs import OutputFolder

# A sample's name, its inputs, and its tensors on their way into or out of the model.
_Frame = tuple[str, Inputs, Tensors]
# How many samples may wait before and after the model, which bounds the memory used.
_AHEAD = 4


def apply(
    runner: Runner,
    samples: Samples,
    out: Path,
    emulated: bool,
    mods: bool = False,
    progress: Callable[[Iterable[None], int], Iterable[None]] = lambda steps, _: steps,
) -> int:
    """Write each sample's answer, and return how many. Reading and writing overlap inference."""
    manifest, task = runner.manifest, runner.task
    if mods and (not manifest.task or manifest.task.classes != ("obstacle", "water", "sky")):
        raise InputError("MODS scores masks of obstacle, water and sky. Leave out --mods.")
    record = {
        "bundle_id": manifest.id,
        "model": manifest.model.model_dump(),
        "target": manifest.target,
        "precision": manifest.precision,
        "runtime": runner.backend.description,
        "emulated": emulated,
        "classes": manifest.task.classes if manifest.task else None,
    }
    note = UNTRAINED if manifest.model.untrained else ""
    place = samples.place.parent if samples.place.name in FRAME_FOLDERS else samples.place
    live, count = isinstance(samples, CameraSamples), 0

    def infer(frame: _Frame) -> _Frame:
        name, inputs, feeds = frame
        return name, inputs, require_finite(task, runner.backend.infer(feeds), name)

    def write(frame: _Frame) -> None:
        nonlocal count
        name, inputs, outputs = frame
        answer = task.postprocess(outputs, inputs)
        task.save(folder, name, inputs, answer)
        if mods:
            folder.save_for_mods(place.name, name, answer["mask"])
        count += 1

    prepared = ((name, inputs, runner.preprocess(inputs)) for name, inputs in samples)
    with (
        OutputFolder(out, record, note, samples.video_fps, live) as folder,
        suppress(KeyboardInterrupt) if live else nullcontext(),  # it ends a camera's run
        closing(overlapped(infer, prepared, runner.backend.contexts, _AHEAD)) as inferred,
        closing(overlapped(write, inferred, 1, _AHEAD)) as written,
    ):
        for _ in progress(written, samples.count):
            pass
    return count
