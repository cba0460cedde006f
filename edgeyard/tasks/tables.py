"""Reading a CSV file by its columns' names."""

import csv
import io
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from edgeyard.errors import InputError, gist, some


@dataclass(frozen=True)
class Row:
    path: Path
    line: int
    cells: Mapping[str, str]

    def number(self, column: str) -> float:
        text = self.cells[column]
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise InputError(
                f"{self.path}, line {self.line}: {column} is '{text}'. Write a number like -1.5."
            )
        return value


def read_table(
    path: Path, required: Sequence[str], aliases: Mapping[str, str] | None = None
) -> list[Row]:
    """The rows below the first line that names every required column, in any case and order."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        for delimiter in ",;\t":
            reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
            for cells in reader:
                names = [cell.strip().lower() for cell in cells]
                renamed = {old: new for old, new in (aliases or {}).items() if new not in names}
                header = [renamed.get(name, name) for name in names]
                if set(required) <= set(header):
                    rows = [_row(path, reader.line_num, header, cells) for cells in reader]
                    return [row for row in rows if any(row.cells.values())]
    except (UnicodeDecodeError, csv.Error) as error:
        raise InputError(f"{path} is not UTF-8 CSV ({gist(error)}). Save it as that.") from error
    raise InputError(f"{path} has no header with {some(required, 9)}. Name those columns.")


def _row(path: Path, line: int, header: list[str], cells: list[str]) -> Row:
    cells = [cell.strip() for cell in cells]
    while header and not header[-1]:
        header = header[:-1]
    named = [name for name in header if name]
    if len(set(named)) < len(named):
        raise InputError(f"{path} names a column twice. Keep one of them.")
    if any(cells[len(header) :]):
        raise InputError(
            f"{path}, line {line} has more cells than the header. Write decimals with a point."
        )
    return Row(path, line, dict(zip(header, cells + [""] * len(header), strict=False)))
