"""Running a measurement in a fresh process, which no earlier work has warmed up or filled."""

import logging
import os
import subprocess
import sys
from contextlib import AbstractContextManager, suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

from edgeyard.errors import EdgeyardError, PrerequisiteError

log = logging.getLogger("edgeyard")
# Ctrl-C is for the caller, which then ends it. With the caller's import path, no file in the
# working folder can shadow a module.
_PROGRAM = f"""
import sys
sys.path[:] = sys.argv[2:]
import signal
signal.signal(signal.SIGINT, signal.SIG_IGN)
from {__name__} import serve
serve(int(sys.argv[1]), {{level}})
"""
# NumPy's threads would otherwise spin on the cores for a tenth of a second after the probe's check.
_ENVIRONMENT = {"OPENBLAS_THREAD_TIMEOUT": "4"}
_CLOSING_S, _STDERR = 30, 2


class FreshProcess(AbstractContextManager):
    """A Python process that will load `bundle`. It starts at once, and ends with the `with` block.

    The first request is a function and its arguments. The function is called there, with the
    connection before those arguments, and answers that request and any later ones.
    """

    def __init__(self, bundle: Path) -> None:
        self._bundle, program = bundle, _PROGRAM.format(level=log.getEffectiveLevel())
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", program, str(theirs.fileno()), *sys.path],
                env=os.environ | _ENVIRONMENT,
                stdin=subprocess.DEVNULL,
                stdout=_STDERR,  # vendors' libraries print, and stdout is for results
                pass_fds=[theirs.fileno()],
            )

    def ask(self, *request: object, timeout_s: float | None = None) -> Any:
        """Send a request and return the answer. An error in the process is raised here."""
        try:
            self._connection.send(request)
            if not self._connection.poll(timeout_s):
                raise PrerequisiteError(f"Running {self._bundle} took over {timeout_s} s.")
            answer = self._connection.recv()
        except (EOFError, ConnectionError):
            raise PrerequisiteError(
                f"The process that ran {self._bundle} ended with status {self._process.wait()}. "
                "Check the free memory, and any message above."
            ) from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        self._connection.close()
        try:
            if failure is None:  # let it release its device
                with suppress(subprocess.TimeoutExpired):
                    self._process.communicate(timeout=_CLOSING_S)
        finally:
            self._process.kill()
            self._process.wait()


def serve(descriptor: int, log_level: int) -> None:
    """The main function of a `FreshProcess`."""
    logging.basicConfig(format="%(message)s")
    log.setLevel(log_level)
    connection = Connection(descriptor)
    with suppress(EOFError, ConnectionError):
        try:
            function, *arguments = connection.recv()
            function(connection, *arguments)
        except (EdgeyardError, OSError) as error:
            connection.send(error)
    os._exit(0)  # unloading the libraries takes as long as a round's timing
