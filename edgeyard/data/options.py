"""The options for reading data. This module loads no array library, so `--help` stays quick."""

from pathlib import Path
from typing import Annotated

from edgeyard.options import Options, numbers, option


class DataOptions(Options):
    """Where the auxiliary inputs come from, and how to read a data set."""

    prompt: str | None = option("What a grounding model should find.", "TEXT")
    radar: Path | None = option(
        "A radar CSV, or a folder of them named after the frames. Default: radar/ beside image/.",
        "PATH",
    )
    horizon: Path | None = option(
        "A folder of horizon masks named after the frames, one mask, or a CSV with the columns "
        "frame, roll and pitch (degrees). Default: imus/ beside images/.",
        "PATH",
    )
    intrinsics: Annotated[tuple[float, float, float, float], numbers(4)] | None = option(
        "The camera's intrinsics in pixels, for a --horizon CSV of angles.", "FX,FY,CX,CY"
    )
    split: str | None = option("The split of the data set to use, like val or testA.", "NAME")
    bit_depth: int | None = option(
        "How many bits 16-bit frames use, if their files do not say.", "N"
    )

    @property
    def data_paths(self) -> list[Path]:
        """The files and folders that these options name."""
        values = (getattr(self, name) for name in DataOptions.model_fields)
        return [value for value in values if isinstance(value, Path)]
