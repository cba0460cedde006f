"""Arguments that several commands share, and reading the compound ones."""

import json
import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from edgeyard.cli.options import with_options
from edgeyard.errors import InputError
from edgeyard.runtimes.registry import run_options


def option(help: str, metavar: str | None = None, *names: str) -> Any:
    """An option whose help line states its own default."""
    return typer.Option(*names, help=help, metavar=metavar, show_default=False)


Settings = Annotated[
    list[str] | None, option("A model option. Repeatable.", "OPTION=VALUE", "--set")
]
Size = Annotated[str | None, option("The network's input size.", "HxW")]
Classes = Annotated[str | None, option("Class names: a,b,c or a file of one a line.", "NAMES")]
Tokenizer = Annotated[
    Path | None, option("Grounding: a tokenizer.json. Default: BERT's, from the hub.", "FILE")
]
BundlePath = Annotated[Path, typer.Argument(metavar="BUNDLE", help="A folder made by export.")]
Threads = Annotated[
    int | None,
    typer.Option(min=1, metavar="N", help="The number of CPU threads. Default: one for each core."),
]
FrameSize = Annotated[
    str | None, option("The size of the frames to time with. Default: the model's input.", "HxW")
]
Emulate = Annotated[bool, option("Emulate the target's precision on the CPU.", None, "--emulate")]
JsonFile = Annotated[Path | None, option("Also save the result to this JSON file.", "FILE")]
# The camera is chosen by `run`'s INPUT, and so has no flag.
with_run_options = with_options(*run_options(), skip=("camera",))
Horizon = Annotated[
    Path | None,
    typer.Option(
        help="A folder of horizon masks named as the frames, one mask, or a CSV with the columns "
        "frame, roll and pitch (degrees). Default: imus/ beside images/."
    ),
]
Radar = Annotated[
    Path | None,
    typer.Option(
        help="A radar CSV, or a folder of them named as the frames. Default: radar/ beside image/."
    ),
]
Prompt = Annotated[
    str | None, typer.Option(metavar="TEXT", help="What a grounding model is to find.")
]
BitDepth = Annotated[
    int | None, option("The bits that 16-bit frames use, where their files do not say.", "N")
]
IntrinsicsText = Annotated[
    str | None, typer.Option(metavar="FX,FY,CX,CY", help="The camera's, for a CSV of angles.")
]


def numbers(text: str | None, count: int, option: str) -> tuple[float, ...] | None:
    if text is None:
        return None
    try:
        values = tuple(float(part) for part in text.replace(",", " ").split())
    except ValueError:
        values = ()
    if len(values) != count or not all(map(math.isfinite, values)):
        raise InputError(f"{option} takes {count} numbers with commas between, not '{text}'.")
    return values


def shape(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[1-9]\d*([x×X,][1-9]\d*)*", text):
        raise InputError(f"'{text}' is not a shape. Write it like 1x3x224x224 or 384x512.")
    return tuple(int(size) for size in re.findall(r"\d+", text))


def frame_size(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    sizes = shape(text)
    if len(sizes) > 2:
        raise InputError(f"'{text}' is not a size. Write HEIGHTxWIDTH, like 384x512.")
    return sizes[0], sizes[-1]


def settings(pairs: list[str]) -> dict[str, Any]:
    """Values are read as JSON where they are that, and are text otherwise."""
    options: list[tuple[str, Any]] = []
    for pair in pairs:
        name, equals, text = pair.partition("=")
        if not name or not equals:
            raise InputError(f"--set takes OPTION=VALUE, not '{pair}'.")
        spelled = {"True": "true", "False": "false", "None": "null"}.get(text, text)
        try:
            options.append((name, json.loads(spelled)))
        except ValueError:
            options.append((name, text))
    return unique(options, "--set")


def unique(pairs: Iterable[tuple[str, Any]], option: str) -> dict[str, Any]:
    """The pairs as a dict, in which no value has replaced another."""
    found: dict[str, Any] = {}
    for name, value in pairs:
        if found.setdefault(name, value) != value:
            raise InputError(f"{option} gives '{name}' twice. Give it once.")
    return found


def class_names(text: str | None) -> list[str] | None:
    if text is None:
        return None
    if "," not in text and (Path(text).suffix or Path(text).is_file()):
        try:
            names = Path(text).read_text(encoding="utf-8-sig").strip().splitlines()
        except UnicodeDecodeError:
            raise InputError(f"{text} is not UTF-8 text. Save it as that.") from None
    else:
        names = text.split(",")
    if not names or not all(name.strip() for name in names):
        raise InputError(f"A class in '{text}' has no name. Name each one.")
    return [name.strip() for name in names]
