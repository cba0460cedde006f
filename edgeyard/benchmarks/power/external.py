"""A meter outside the machine, that prints its watts a line at a time."""

import os
import re
import select
import shlex
import signal
import subprocess
import threading
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

import serial

from edgeyard.benchmarks.power.meter import SHORTEST_INTERVAL_S, Meter, MeterError
from edgeyard.errors import InputError, first_line

DEFAULT_BAUD = 115_200
_READING = re.compile(rb"(\d{1,9}(?:\.\d*)?(?:[eE][-+]?\d{1,2})?) *(mW|W|)")
_LONGEST_LINE = 4096


class _LineMeter(Meter):
    @abstractmethod
    def _open(self) -> AbstractContextManager[int]:
        """The descriptor that the lines come from."""

    def readings(self, stop: threading.Event) -> Iterator[float]:
        try:
            with self._open() as source:
                yield from self._parse(source, stop)
        except OSError as error:
            raise MeterError(f"{self.description} failed: {first_line(error)}") from error

    def _parse(self, source: int, stop: threading.Event) -> Iterator[float]:
        unfinished = b""
        while not stop.is_set():
            if not select.select([source], [], [], SHORTEST_INTERVAL_S)[0]:
                continue
            if not (block := os.read(source, 1 << 16)):
                raise MeterError(f"{self.description} ended")
            *lines, unfinished = re.split(rb"[\r\n]", unfinished[-_LONGEST_LINE:] + block)
            watts = []
            for line in filter(None, map(bytes.strip, lines)):
                if found := _READING.fullmatch(line):
                    watts.append(float(found[1]) / (1000 if found[2] == b"mW" else 1))
                else:
                    self.said = first_line(line[:200].decode(errors="replace"))
            if watts:  # lines that arrive together count as one reading
                yield sum(watts) / len(watts)
                stop.wait(SHORTEST_INTERVAL_S / 10)


class CommandMeter(_LineMeter):
    """A program that prints the watts."""

    def __init__(self, command: str) -> None:
        try:
            self._words = shlex.split(command)
        except ValueError as error:
            raise InputError(
                f"--meter-command cannot be read: {error}. Check its quotes."
            ) from None
        if not self._words:
            raise InputError("--meter-command is empty. Give a program that prints watts.")
        self.description = f"the command `{command}`"

    @contextmanager
    def _open(self) -> Iterator[int]:
        with subprocess.Popen(
            self._words,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=os.environ | {"PYTHONUNBUFFERED": "1"},
            start_new_session=True,  # so that its children end with it
        ) as process:
            assert process.stdout
            try:
                yield process.stdout.fileno()
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


class SerialMeter(_LineMeter):
    """A serial port, given as PORT or PORT@BAUD, that sends the watts."""

    def __init__(self, port: str) -> None:
        path, _, baud = port.rpartition("@")
        self._path, self._baud = (path, int(baud)) if baud.isdecimal() else (port, DEFAULT_BAUD)
        self.description = f"the meter on {self._path}"

    @contextmanager
    def _open(self) -> Iterator[int]:
        with serial.Serial(self._path, self._baud, exclusive=True) as port:
            yield port.fileno()


def external_meter(command: str | None, port: str | None) -> Meter | None:
    """The meter that `--meter-command` or `--meter-port` names, if either does."""
    if command is None:
        return None if port is None else SerialMeter(port)
    if port is not None:
        raise InputError("Give --meter-command or --meter-port, not both.")
    return CommandMeter(command)
