"""Other packages' targets, installed by pip into a folder of their own."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tests import sshd

TOY = Path(__file__).parent / "targets" / "toy"


@dataclass
class Ran:
    status: int
    out: str
    err: str


@dataclass
class Installed:
    site: Path

    def python(self, *arguments):
        """Run a fresh Python that sees the packages."""
        path = os.pathsep.join([str(self.site), str(Path(__file__).parents[1])])
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(
            command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True
        )
        return Ran(done.returncode, done.stdout, done.stderr)

    def cli(self, *arguments):
        return self.python("-m", "edgeyard", *arguments)


def install(folder, name, files, **targets):
    """Make a wheel of `files` that registers `targets`, and install it with no index."""
    points = "".join(f"{target} = {place}\n" for target, place in targets.items())
    files = files | {f"{name}-1.0.dist-info/entry_points.txt": f"[edgeyard.targets]\n{points}"}
    needs = ["edgeyard", 'toy-driver; extra == "toy"', 'toy-compiler; extra == "export"']
    wheel = sshd.write_wheel(folder, name, files, needs)
    pip = [sys.executable, sshd.PIP / "pip", "--isolated", "install", "--no-index", "--no-deps"]
    subprocess.run([*pip, "-q", "--target", folder / "site", wheel], check=True)
    return Installed(folder / "site")


def install_toy(folder):
    files = {path.relative_to(TOY).as_posix(): path.read_text() for path in TOY.rglob("*.py")}
    return install(folder, "toy_target", files, toy="toy_target:TARGET")
