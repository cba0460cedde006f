"""Failures that a user can act on. Each message names the cause and the next step."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class EdgeyardError(Exception):
    """The base of every error that the command line prints without a traceback."""

    exit_status = 2


class InputError(EdgeyardError, ValueError):
    """An argument or a file is wrong."""


class PrerequisiteError(EdgeyardError):
    """A package, a driver or a device is missing."""


class DeviceError(EdgeyardError):
    """A device that was opened has failed. Only a missing one may become "not checked"."""


class CompileError(EdgeyardError):
    """The target cannot take this model."""


class VerificationError(EdgeyardError):
    """The deployed model's answers differ from the source's."""

    exit_status = 1


class InconclusiveError(EdgeyardError):
    """There is too little evidence to say."""

    exit_status = 3


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Turn a failed import into advice on which extra to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise PrerequisiteError(
            f"This needs the Python package '{error.name}'. Install edgeyard again with its "
            f"'{extra}' extra, as in: pip install '.[{extra}]'"
        ) from error


def first_line(error: BaseException | str, lines: int = 1) -> str:
    """The first line, or `lines` lines, of another library's message, to quote in ours."""
    kept = [line.strip() for line in str(error).splitlines() if line.strip()][:lines]
    return " ".join(kept)[:600] or type(error).__name__


def format_list(names: Iterable[object], most: int = 4) -> str:
    """The names joined by commas. Past `most` of them, the rest are counted."""
    words = [str(name) for name in names]
    more = f" and {len(words) - most} more" if len(words) > most else ""
    return ", ".join(words[:most]) + more or "none"
