"""Fetching the one OpenVINO release whose wheel holds the MyriadX compiler."""

import logging
import platform
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from filelock import FileLock

from edgeyard import storage
from edgeyard.errors import PrerequisiteError, first_line

VERSION = "2021.4.2"
WHEEL_SHA256 = "2260ac472b2834d520789dd29e15eaeeae62eba8c1867159efbda82940d2012f"
_WHEEL_TAGS = ("--python-version", "3.9", "--platform", "manylinux2014_x86_64")
_DOWNLOAD_TIMEOUT_S = 600


def libraries() -> Path:
    """The folder of its shared libraries. They are under Intel's licence, so are not shipped."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise PrerequisiteError(
            "The offline MyriadX compiler runs only on x86-64 Linux. Export there and copy the "
            "bundle, or upload the model to Luxonis with --compiler blobconverter."
        )
    folder = storage.cache_entry("toolchains", f"openvino-{VERSION}")
    if not folder.exists():
        with FileLock(folder.with_name("lock")):
            if not folder.exists():
                _install(folder)
    return folder


def _install(folder: Path) -> None:
    logging.getLogger("edgeyard").info("Fetching the MyriadX compiler (28 MB, once)")
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        command = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:"]
        command += [*_WHEEL_TAGS, "--dest", scratch, f"openvino=={VERSION}"]
        try:
            subprocess.run(
                command, cwd=scratch, capture_output=True, check=True, timeout=_DOWNLOAD_TIMEOUT_S
            )
        except subprocess.SubprocessError as error:
            said = (getattr(error, "stderr", None) or b"no answer").decode(errors="replace")
            raise PrerequisiteError(
                f"pip could not fetch openvino=={VERSION}, which holds the MyriadX compiler: "
                f"{first_line(said.strip().splitlines()[-1])} Check your package index, and try "
                "again."
            ) from error
        (wheel,) = Path(scratch).glob("*.whl")
        if storage.sha256(wheel) != WHEEL_SHA256:
            raise PrerequisiteError(f"{wheel.name} is not Intel's file. Check your package index.")
        with zipfile.ZipFile(wheel) as archive:
            members = [name for name in archive.namelist() if name.startswith("openvino/libs/")]
            archive.extractall(scratch, members)
        Path(scratch, "openvino", "libs").rename(folder)
