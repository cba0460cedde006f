"""Running a bundle over files, and writing the answers."""

from collections.abc import Iterator
from pathlib import Path

from edgeyard.manifest import UNTRAINED
from edgeyard.runtimes.runner import Runner
from edgeyard.tasks.outputs import OutputFolder
from edgeyard.tasks.samples import Samples


def apply(runner: Runner, samples: Samples, out: Path, emulated: bool) -> Iterator[str]:
    """Yields each sample's name once its answer is written."""
    manifest = runner.manifest
    record = {
        "model": manifest.model.model_dump(),
        "target": manifest.target,
        "precision": manifest.precision,
        "runtime": runner.backend.description,
        "emulated": emulated,
        "classes": manifest.task.classes if manifest.task else None,
    }
    note = UNTRAINED if manifest.model.untrained else ""
    with OutputFolder(out, record, note, samples.video_fps) as folder:
        for name, inputs in samples:
            runner.task.save(folder, name, inputs, runner(**inputs))
            yield name
