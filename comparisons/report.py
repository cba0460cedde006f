"""Measures the trained maritime models, and draws the top of their report for the manual.

Usage: python -m comparisons.report FOLDER, which gets report.html and report.png
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image

import edgeyard
from comparisons.trained import checkpoint
from tests.browser import chromium

BUNDLES = {
    "ewasr-fp32": ("ewasr_resnet18_imu", "fp32"),
    "ewasr-bf16": ("ewasr_resnet18_imu", "bf16"),
    "wasr-light-fp32": ("wasr_resnet18_imu", "fp32"),
    "wasr-light-bf16": ("wasr_resnet18_imu", "bf16"),
}
PICTURE = "1240,1560"


def measure(folder):
    bundles = [
        edgeyard.export(
            checkpoint(model),
            out=folder / name,
            target="openvino",
            precision=precision,
            data="synthetic",
        )
        for name, (model, precision) in BUNDLES.items()
    ]
    results = {
        "bench": edgeyard.bench(*bundles, threads=1, seconds=3, latency_only=True),
        "eval": edgeyard.evaluate(*bundles, data="synthetic", threads=1),
        "check": edgeyard.check(bundles[0], bundles[1], threads=1),
        "profile": edgeyard.profile(bundles[0], threads=1),
    }
    for name, result in results.items():
        result.save(path := folder / f"{name}.json")
        yield path


def main():
    folder = Path(sys.argv[1]).resolve()
    page = edgeyard.report(*measure(folder), out=folder / "report.html")
    with tempfile.TemporaryDirectory() as scratch:
        shot = Path(scratch, "shot.png")
        options = f"--screenshot={shot}", f"--window-size={PICTURE}", "--hide-scrollbars"
        subprocess.run([*chromium(scratch), *options, page], check=True, capture_output=True)
        Image.open(shot).convert("RGB").quantize(128).save(folder / "report.png", optimize=True)


if __name__ == "__main__":
    main()
