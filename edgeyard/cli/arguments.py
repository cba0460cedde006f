"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer

from edgeyard.cli.options import with_options
from edgeyard.options import Options, Size
from edgeyard.runtimes.registry import run_options


def option(help: str, metavar: str | None = None, *names: str, min: int | None = None) -> Any:
    """An option whose help line states its own default."""
    return typer.Option(*names, help=help, metavar=metavar, min=min, show_default=False)


def argument(help: str, metavar: str) -> Any:
    """A positional argument."""
    return typer.Argument(metavar=metavar, help=help)


BundlePath = Annotated[Path, argument("A folder made by export.", "BUNDLE")]
Threads = Annotated[
    int | None, option("The number of CPU threads. Default: one for each core.", "N", min=1)
]
FrameSize = Annotated[
    str | None, option("The size of the frames to time with. Default: the model's input.", "HxW")
]
Emulate = Annotated[bool, option("Emulate the target's precision on the CPU.", None, "--emulate")]
JsonFile = Annotated[Path | None, option("Also save the result to this JSON file.", "FILE")]
# The camera is chosen by `run`'s INPUT, and so has no flag.
with_run_options = with_options(*run_options(), skip=("camera",))


class _FrameOptions(Options):
    frame_size: Size | None = None


def frame_size(text: str | None) -> Size | None:
    """Read `--frame-size`."""
    return _FrameOptions.parse(frame_size=text).frame_size
