"""One ssh connection, with the agent at its far end."""

import json
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from edgeyard.errors import PrerequisiteError, first_line
from edgeyard.remote import agent

# For settings that the user's config leaves off. Without them a dead board would hang the job.
_UNLESS_SET = {
    "connecttimeout none": "ConnectTimeout=20",
    "serveraliveinterval 0": "ServerAliveInterval=10",
}


class Connection:
    """The board's shell sees one fixed command. Names and paths travel as data on its input."""

    def __init__(self, host: str, patterns: Sequence[str] = ()) -> None:
        source = Path(agent.__file__).read_bytes()
        program = f"import sys; exec(sys.stdin.buffer.read({len(source)}))"
        config = subprocess.run(["ssh", "-G", "--", host], capture_output=True, text=True).stdout
        options = [f"-o{ours}" for off, ours in _UNLESS_SET.items() if off in config.splitlines()]
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._ssh: Any = subprocess.Popen(
            ["ssh", "-T", *options, "--", host, shlex.join(["python3", "-I", "-c", program])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
        )
        self._reached = False
        self.write(source + json.dumps(patterns).encode() + b"\n")

    def write(self, data: bytes) -> None:
        """Send bytes to the agent."""
        with suppress(BrokenPipeError):  # the next read says why
            self._ssh.stdin.write(data)
            self._ssh.stdin.flush()

    def receive(self) -> dict[str, Any]:
        """The agent's next message."""
        for line in self._ssh.stdout:
            if line.startswith(agent.MARK) and line.endswith(b"\n"):
                self._reached, message = True, json.loads(line.removeprefix(agent.MARK))
                if "error" in message:
                    raise PrerequisiteError(
                        f"{first_line(message['error'], 9)}. Fix that on the board."
                    )
                return message
        raise self._lost()

    def read(self, size: int) -> bytes:
        """The bytes of a file that a message has announced."""
        if len(data := self._ssh.stdout.read(size)) < size:
            raise self._lost()
        return data

    def _lost(self) -> PrerequisiteError:
        status = self._ssh.wait()
        self._errors.seek(0)
        last = self._errors.read().decode(errors="replace").strip().splitlines()[-2:]
        said = first_line("\n".join(last), 2) if last else f"ssh ended with status {status}"
        if self._reached:
            return PrerequisiteError(
                f"The connection dropped ({said}). Run it again; what was sent stays on the board."
            )
        return PrerequisiteError(
            f"The board cannot be reached ({said}). Check that ssh logs in and finds python3."
        )

    def stop(self) -> None:
        """Cut the connection, from any thread. The board then stops the job."""
        self._ssh.terminate()

    def close(self) -> None:
        """End the session, and wait for ssh to exit."""
        with suppress(BrokenPipeError):
            self._ssh.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            self._ssh.wait(1)
        self._ssh.kill()
        self._ssh.wait()
        self._ssh.stdout.close()
        self._errors.close()
