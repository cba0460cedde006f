"""Reading a CSV file by its columns' names."""

import csv
import io
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from edgeyard.errors import InputError, first_line, format_list

_FRAME_COLUMNS = ("file", "file_name", "filename", "frame", "image")
_NUMBERED = [
    f"{of}_{n}" for of in ("frame", "image") for n in ("id", "idx", "index", "no", "number")
]
# The names that tables give to the column that says which frame a row is for.
FRAME_ALIASES = dict.fromkeys((*_FRAME_COLUMNS, *_NUMBERED), "frame")
# A spreadsheet's summary row holds numbers, but is not data.
_SUMMARY = re.compile(r"(grand |sub)?totals?:?|sum|average|mean", re.IGNORECASE)


@dataclass(frozen=True)
class Row:
    """One row of a table, with its cells by column name."""

    path: Path
    line: int
    cells: Mapping[str, str]
    decimal_mark: str

    def number(self, column: str) -> float:
        """The cell in that column as a finite number."""
        text = self.cells[column]
        if self.decimal_mark == "," and "." in text:
            raise InputError(
                f"{self.path}, line {self.line}: {column} is '{text}', whose point may separate "
                "thousands. Leave such points out, or save the file with commas between its cells."
            )
        try:
            value = float(text.replace(self.decimal_mark, ".").replace("\N{MINUS SIGN}", "-"))
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise InputError(
                f"{self.path}, line {self.line}: {column} is '{text}'. Write a number like -1.5."
            )
        return value


def name_key(name: str) -> str:
    """Normalise a name's case, and remove the spaces, hyphens and underscores between its words."""
    return re.sub(
        r"(?<=\w)[\s_-]+(?=\w)", "", unicodedata.normalize("NFKC", name).strip()
    ).casefold()


def read_text(path: Path) -> str:
    """A user's text file, which must be UTF-8."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as that.") from None


def read_table(
    path: Path, required: Sequence[str], aliases: Mapping[str, str] | None = None
) -> Iterator[Row]:
    """The rows below the first line that names every required column, in any case and order."""
    text = read_text(path)
    try:
        for delimiter in ",;\t":
            reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
            headers = (_header(cells, aliases or {}) for cells in reader)
            if header := next((names for names in headers if set(required) <= set(names)), None):
                mark = _decimal_mark(text) if delimiter == ";" else "."
                yield from _rows(path, header, ((reader.line_num, row) for row in reader), mark)
                return
    except csv.Error as error:
        raise InputError(f"{path} is not CSV ({first_line(error)}). Save it as that.") from error
    raise InputError(f"{path} has no header with {format_list(required, 9)}. Name those columns.")


def _decimal_mark(text: str) -> str:
    """The decimal mark of a file with semicolons: a comma, unless a cell shows it is a point."""
    pointed = re.finditer(
        r'(?:^|;)[ "]*[-+\u2212]?(\d*\.\d+(?:[eE][-+]?\d+)?)[ "]*(?=;|$)', text, re.M
    )
    return "," if all(re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", each[1]) for each in pointed) else "."


def _header(cells: list[str], aliases: Mapping[str, str]) -> list[str]:
    """Each column's name. Of the aliases for a name, only the first in `aliases` takes it."""
    names = [name_key(cell) for cell in cells]
    while names and not names[-1]:
        names.pop()
    for alias, name in aliases.items():
        if name not in names:
            names = [name if each == name_key(alias) else each for each in names]
    return names


def _rows(
    path: Path, header: list[str], lines: Iterable[tuple[int, list[str]]], mark: str
) -> Iterator[Row]:
    if twice := {name for name in header if name and header.count(name) > 1}:
        raise InputError(f"{path} has more than one column for {format_list(twice)}. Keep one.")
    for line, raw in lines:
        cells = [cell.strip() for cell in raw]
        if not any(cells) or _SUMMARY.fullmatch(next(filter(None, cells))):
            continue
        if any(cells[len(header) :]):
            raise InputError(
                f"{path}, line {line} has more cells than the header. Write decimals with a point."
            )
        padded = cells + [""] * len(header)
        yield Row(path, line, dict(zip(header, padded, strict=False)), mark)


def inert(cell: object) -> object:
    """Escape a cell, so that a spreadsheet cannot run a file's or a class's name as a formula."""
    risky = isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{cell}" if risky else cell
