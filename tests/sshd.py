"""Boards that are this machine: an sshd on loopback, with keys and settings of its own."""

import ensurepip
import getpass
import os
import shlex
import shutil
import socket
import subprocess
import sys
import sysconfig
import threading
import zipfile
from contextlib import ExitStack, suppress
from pathlib import Path

SSHD = shutil.which("sshd", path="/usr/sbin:/usr/local/sbin")
PIP = next(Path(ensurepip.__file__).parent.glob("_bundled/pip-*.whl"), None)


def write_wheel(folder, name, files=(), needs=(), version="1.0"):
    info = f"{name}-{version}.dist-info"
    requires = "".join(f"Requires-Dist: {need}\n" for need in needs)
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{requires}"
    contents = dict(files) | {
        f"{info}/METADATA": metadata,
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/RECORD": "",
    }
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        for path, text in contents.items():
            wheel.writestr(path, text)
    return wheel.filename


def write_index(folder):
    """pip, and in place of the runtime's 100 MB of wheels, one that points at this venv's."""
    folder.mkdir()
    shutil.copy(PIP, folder)
    write_wheel(folder, "runtime", {"runtime.pth": sysconfig.get_path("purelib")})


class Boards(ExitStack):
    """`boat1`, `boat2`, `stranger` with an unknown host key, and `dead`, whose port refuses."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.links, self.sessions = folder, [], []
        (folder / "bin").mkdir()
        for key in ("host", "user"):
            subprocess.run(
                ["ssh-keygen", "-qN", "", "-t", "ed25519", "-f", folder / key], check=True
            )
        if os.getuid() == 0:
            Path("/run/sshd").mkdir(exist_ok=True)  # as root, sshd will not start without it
        self._script("python3", os.path.realpath(sys.executable))
        self._script("ssh", shutil.which("ssh"), "-F", folder / "config")
        ports = {name: self._start(name) for name in ("boat1", "boat2")}
        dead = self.enter_context(socket.socket())
        dead.bind(("127.0.0.1", 0))
        ports |= {"dead": dead.getsockname()[1], "stranger": ports["boat1"]}
        (folder / "known").write_text(f"boat {(folder / 'host.pub').read_text()}")
        (folder / "config").write_text(
            "".join(f"Host {name}\n Port {port}\n" for name, port in ports.items())
            + f"Host boat*\n HostKeyAlias boat\nHost *\n HostName 127.0.0.1\n BatchMode yes\n"
            f" User {getpass.getuser()}\n IdentityFile {folder}/user\n IdentityAgent none\n"
            f" UserKnownHostsFile {folder}/known\n GlobalKnownHostsFile /dev/null\n"
            " KexAlgorithms curve25519-sha256\n"
        )

    def _script(self, name, *command):
        script = self.folder / "bin" / name
        script.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
        script.chmod(0o755)

    def home(self, name):
        return self.folder / f"{name}'s home"

    def _start(self, name):
        (home := self.home(name)).mkdir()
        (home / ".bashrc").write_text("printf 'Welcome aboard'\n")
        (config := self.folder / f"{name}.conf").write_text(
            f"HostKey {self.folder}/host\nAuthorizedKeysFile {self.folder}/user.pub\n"
            "StrictModes no\nUsePAM no\nPermitUserRC no\nPasswordAuthentication no\n"
            f'SetEnv "HOME={home}" "TMPDIR={home}" PATH={self.folder}/bin:/usr/bin:/bin\n'
        )
        listener = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        serving = threading.Thread(target=self._serve, args=[listener, config])
        serving.start()
        self.callback(self.drop)
        self.callback(serving.join)
        self.callback(listener.shutdown, socket.SHUT_RDWR)
        return listener.getsockname()[1]

    def _serve(self, listener, config):
        """An sshd for each connection, as inetd starts them, so that a test can cut the link."""
        with suppress(OSError):
            while link := listener.accept()[0]:
                self.links.append(link)
                command = [SSHD, "-i", "-f", config, "-E", self.folder / "log"]
                self.sessions.append(subprocess.Popen(command, stdin=link, stdout=link))

    def drop(self):
        while self.links:
            with suppress(OSError), self.links.pop() as link:
                link.shutdown(socket.SHUT_RDWR)
        while self.sessions:
            self.sessions.pop().wait()
