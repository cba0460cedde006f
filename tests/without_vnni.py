"""Run a command as on an x86 CPU with AVX2, but without AVX-512, VNNI or bf16.

    python -m tests.without_vnni make test

It holds for every Python process that the command starts. It needs Linux, a C compiler, and a CPU
with the `cpuid_fault` flag, unless the CPU lacks those instructions anyway.
"""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

from edgeyard import storage
from edgeyard.runtimes.backend import cpu_info

SOURCE = Path(__file__).with_suffix(".c")


def _has_newer_instructions() -> bool:
    return any(word in cpu_info("flags") for word in ("avx512", "vnni"))


def obstacle() -> str | None:
    """Why this machine cannot pass for such a CPU, if it cannot."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return "hiding VNNI needs Linux on x86"
    if _has_newer_instructions() and not (
        "cpuid_fault" in cpu_info("flags") and shutil.which("cc")
    ):
        return "hiding VNNI needs a C compiler, and a CPU with the cpuid_fault flag"
    return None


def environment() -> dict[str, str]:
    """The variables for a process that must see such a CPU."""
    if not _has_newer_instructions():
        return dict(os.environ)
    library = storage.cache_dir("without-vnni") / f"{storage.sha256(SOURCE)[:16]}.so"
    if not library.exists():
        with storage.replacing(library) as scratch:
            subprocess.run(["cc", "-O2", "-shared", "-fPIC", SOURCE, "-o", scratch], check=True)
    return {**os.environ, "LD_PRELOAD": str(library)}


if __name__ == "__main__":
    if problem := obstacle() or ("give a command to run" if len(sys.argv) < 2 else None):
        sys.exit(f"Nothing was run: {problem}.")
    os.execvpe(sys.argv[1], sys.argv[1:], environment())
